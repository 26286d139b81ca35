// The view of one category. It follows the address: #category=…&metric=…
const data = JSON.parse(document.getElementById("data").textContent);
const [metricBox, categoryBox, heading, figures, worst, ranking] =
  ["metric", "category", "categories", "figures", "worst", "ranking"].map((id) => document.getElementById(id));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A category's mean over the sets, such that less is worse. One with no value comes last.
function merit(category, key) {
  const values = (data.categories[category].scores[key] ?? []).filter(Boolean).map((each) => each.value);
  if (!values.length) return Number.MAX_VALUE;
  return ((data.metrics[key].higher ? 1 : -1) * values.reduce((a, b) => a + b)) / values.length;
}

function figureRow(key, cells) {
  const button = element("button", { type: "button", ariaPressed: key === metricBox.value }, data.metrics[key].title);
  button.onclick = () => {
    go(categoryBox.value, key);
    figures.querySelector("[aria-pressed=true]").focus();
  };
  return element("tr", {}, element("th", { scope: "row" }, button), ...cells.map((cell, set) => {
    const made = element("td", {}, cell?.text ?? "–", element("small", {}, cell?.interval ?? ""));
    made.dataset.set = data.sets[set];
    return made;
  }));
}

function sheet(images, set) {
  const pictures = (images ?? []).map(([number, name, value]) => element("figure", {},
    element("img", { src: data.thumbnails[number], alt: `${name} of ${data.sets[set]}` }),
    element("figcaption", {}, `${name} `, element("b", {}, value))));
  const none = element("p", { className: "muted" }, images ? "No image falls short." : "Not measured.");
  return element("div", {}, element("h4", {}, data.sets[set]),
    pictures.length ? element("div", { className: "sheet" }, ...pictures) : none);
}

function show(category, key) {
  const sorted = Object.keys(data.categories).sort((a, b) => merit(a, key) - merit(b, key));
  categoryBox.replaceChildren(...sorted.map((name) => new Option(name, name)));
  metricBox.value = key;
  categoryBox.value = Object.hasOwn(data.categories, category) ? category : sorted[0];
  const { scores, worst: ranked } = data.categories[categoryBox.value];
  const { title, quantity } = data.metrics[key];
  const measure = quantity === key ? title : `distance from the real median (${title})`;
  ranking.textContent = `The worst images of ${categoryBox.value}, by ${measure}`;
  const keys = [...metricBox.options].map((each) => each.value).filter((each) => each in scores);
  figures.replaceChildren(...keys.map((each) => figureRow(each, scores[each])));
  const missing = element("p", { className: "muted" }, "Not measured.");
  worst.replaceChildren(...(ranked[quantity]?.map(sheet) ?? [missing]));
}

// With no category, the metric's worst is shown.
function go(category, metric) {
  show(category, metric);
  history.pushState(null, "", `#${new URLSearchParams({ category: categoryBox.value, metric })}`);
}

function follow() {
  const asked = new URLSearchParams(location.hash.slice(1));
  if (!Object.hasOwn(data.metrics, asked.get("metric"))) return show(null, firstMetric);
  show(asked.get("category"), asked.get("metric"));
  heading.scrollIntoView();
  categoryBox.focus({ preventScroll: true });
}

const firstMetric = metricBox.value;
categoryBox.onchange = () => go(categoryBox.value, metricBox.value);
metricBox.onchange = () => go(null, metricBox.value);
addEventListener("hashchange", follow);
addEventListener("click", ({ target }) => target.hash === location.hash && follow()); // it changes no hash
follow();
