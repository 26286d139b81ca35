// The pictures that this tab has made, and the viewer, which shows one of them beside its input or beside another.

const pictures = [];
let shown = null;
const picker = new Picker($("picker"), { onChoose: chooseCandidates });

// `picture` has a `name`, a `file`, a `summary`, `warnings`, `settings` as [label, value] pairs, a `seed`,
// the `form` that made it, and the addresses `url`, `explanation` and, if it was made from another picture, `before`.
// A refinement may also have its `candidates` as a file, their `sheet`, and its `choices`.
function remember(picture) {
  pictures.push(picture);
  const thumbnail = element("img", { src: picture.url, alt: "" });
  picture.button = element("button", { type: "button", onclick: () => view(picture) }, thumbnail, picture.name);
  $("history").prepend(picture.button);
  onbeforeunload = (event) => event.preventDefault(); // the server keeps no copy, so ask before leaving
  $("empty").hidden = true;
  $("outcome").hidden = false;
  view(picture);
}

function view(picture) {
  shown = picture;
  for (const each of pictures) each.button.ariaPressed = each === picture;
  $("summary").textContent = picture.summary;
  $("warnings").replaceChildren(...picture.warnings.map((text) => element("li", {}, text)));
  Object.assign($("download"), { href: picture.url, download: picture.file.name });
  $("reuse-seed").textContent = `Reuse seed ${picture.seed}`;
  $("explanation").src = $("explanation").parentElement.href = picture.explanation;
  const others = pictures.flatMap((each, index) => (each === picture ? [] : new Option(each.name, index)));
  $("against").replaceChildren(...(picture.before ? [new Option("Before", "before")] : []), new Option("Nothing", "none"), ...others);
  picker.show(picture.sheet, picture.choices);
  compare();
}

// The server lays the choices over the first result. Until it has, there is nothing to download.
async function chooseCandidates(choices) {
  const picture = shown, { first, candidates } = picture;
  picture.choices = choices;
  picker.show(picture.sheet, choices);
  $("download").removeAttribute("href");
  $("error").textContent = "";
  try {
    const answer = await call("choose", { method: "POST", ...asForm({ image: first.file, candidates, choices: JSON.stringify(choices) }) });
    const file = new File([await answer.blob()], first.file.name, first.file);
    if (picture.choices !== choices) return; // another was chosen meanwhile
    if (picture.url !== first.url) URL.revokeObjectURL(picture.url);
    const summary = picture.sheet.regions.every(({ chosen }, index) => chosen === choices[index]) ? first.summary : "Your choice.";
    Object.assign(picture, { file, url: URL.createObjectURL(file), summary, saved: choices, before: picture.input });
    picture.button.firstChild.src = picture.url;
  } catch (error) {
    if (picture.choices === choices) picture.choices = picture.saved;
    complain(error);
  }
  if (shown === picture) view(picture);
}

function compare() {
  const choice = $("against").value;
  fillFigure($("other"), choice === "before" ? { name: "Before", url: shown.before, settings: [] } : pictures[choice]);
  fillFigure($("result"), choice === "before" ? { ...shown, name: `After: ${shown.name}` } : shown);
}

function fillFigure(figure, picture) {
  figure.hidden = !picture;
  if (!picture) return;
  const [caption, link, settings] = figure.children;
  caption.textContent = link.firstElementChild.alt = picture.name;
  link.href = link.firstElementChild.src = picture.url;
  settings.replaceChildren(...picture.settings.flatMap(([label, value]) => [element("dt", {}, label), element("dd", {}, value)]));
}
