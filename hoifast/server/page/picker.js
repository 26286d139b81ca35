// Each region enlarged, with the original and its candidates. A choice is a number: 0 is the original.

const TILE = 256; // the fewest pixels of a tile's longer side

async function decoded(src) {
  const image = element("img", { src });
  await image.decode();
  return image;
}

// The server's candidates, with an `image` that is ready to draw in each cutout and patch.
async function decodeSheet({ preview, regions }) {
  const cutout = async ({ box, picture }) => ({ box, image: await decoded(picture) });
  const patch = async ({ box, picture, opacity, verdict }) => {
    const [colours, alpha] = await Promise.all([picture, opacity].map(decoded));
    const image = new OffscreenCanvas(colours.width, colours.height), context = image.getContext("2d");
    context.drawImage(colours, 0, 0);
    context.globalCompositeOperation = "destination-in";
    context.drawImage(alpha, 0, 0, image.width, image.height);
    return { box, image, verdict };
  };
  const region = async ({ name, box, chosen, view, candidates }) => {
    const [shown, ...patches] = await Promise.all([cutout(view), ...candidates.map(patch)]);
    return { name, box, chosen, view: shown, candidates: patches };
  };
  const [whole, ...parts] = await Promise.all([cutout(preview), ...regions.map(region)]);
  return { preview: whole, regions: parts };
}

// Draws `cutout` with `choices` laid over it, `side` pixels long.
function drawChoices(canvas, sheet, cutout, choices, side) {
  const [left, top, right, bottom] = cutout.box, scale = side / Math.max(right - left, bottom - top);
  Object.assign(canvas, { width: Math.ceil((right - left) * scale), height: Math.ceil((bottom - top) * scale) });
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "medium" });
  const patches = choices.map((number, index) => sheet.regions[index].candidates[number - 1]);
  for (const { box: [x1, y1, x2, y2], image } of [cutout, ...patches.filter(Boolean)]) {
    context.drawImage(image, (x1 - left) * scale, (y1 - top) * scale, (x2 - x1) * scale, (y2 - y1) * scale);
  }
}

// Whether a key is meant for the page, and not for a field or for the browser.
const isShortcut = (event) =>
  !(event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea, select"));

class Picker {
  // `onChoose` gets the choices of all regions. `onMore` and `onSelect` get a region's index, and are optional.
  // Space and the arrow keys scroll as usual, unless the picker `ownsKeys` or has the focus.
  constructor(root, handlers) {
    Object.assign(this, { root, ...handlers, sheet: null, rows: [] });
    // A tile is drawn when it nears the screen: a crowd has hundreds.
    this.observer = new IntersectionObserver((entries) => {
      for (const { target, isIntersecting } of entries) if (isIntersecting) this.draw(this.rows.indexOf(target));
    }, { rootMargin: "300px" });
    addEventListener("keydown", (event) => this.rows.length && isShortcut(event) && this.press(event));
  }

  show(sheet, choices) {
    this.choices = choices;
    if (sheet !== this.sheet) {
      this.sheet = sheet;
      this.rows = (sheet?.regions ?? []).map((region, index) => this.row(region, index));
      // What the repair changed comes first.
      this.order = [...this.rows.keys()].sort((a, b) => !sheet.regions[a].chosen - !sheet.regions[b].chosen);
      this.root.replaceChildren(...this.order.map((index) => this.rows[index]));
      this.select(this.order[0]);
    }
    this.observer.disconnect();
    for (const [index, row] of this.rows.entries()) {
      row.querySelectorAll(".tiles button").forEach((tile, number) => (tile.ariaPressed = number === choices[index]));
      this.observer.observe(row);
    }
  }

  row({ name, view, chosen, candidates }, index) {
    const [x1, y1, x2, y2] = view.box;
    const tiles = ["original", ...candidates.map(({ verdict }) => verdict)].map((verdict, number) => {
      const canvas = element("canvas", { width: x2 - x1, height: y2 - y1, ariaHidden: true });
      const label = element("span", {}, element("kbd", {}, number), " ", number && number === chosen ? "hoifast's choice" : verdict);
      return element("button", { type: "button", onclick: () => this.choose(index, number) }, canvas, label);
    });
    const more = this.onMore ? [element("button", { type: "button", onclick: () => this.onMore(index) }, "More candidates")] : [];
    const head = element("div", { className: "actions" }, element("b", {}, name), ...more);
    return element("div", { className: "region", role: "group", ariaLabel: name }, head, element("div", { className: "tiles" }, ...tiles));
  }

  draw(index) {
    const canvases = this.rows[index]?.querySelectorAll("canvas") ?? [];
    const side = Math.max(TILE, canvases[0]?.clientWidth * devicePixelRatio);
    canvases.forEach((canvas, number) => {
      drawChoices(canvas, this.sheet, this.sheet.regions[index].view, this.choices.with(index, number), side);
    });
  }

  select(index, { scroll = false } = {}) {
    this.active = index;
    this.rows.forEach((row, each) => (row.ariaCurrent = each === index));
    if (scroll) this.rows[index].scrollIntoView({ block: "nearest" });
    this.onSelect?.(index);
  }

  choose(index, number) {
    this.select(index);
    if (number !== this.choices[index]) this.onChoose(this.choices.with(index, number));
  }

  press(event) {
    if (!/^\d$/.test(event.key) && !this.ownsKeys && !this.root.contains(event.target)) return;
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key], count = this.sheet.regions[this.active].candidates.length;
    const next = this.order[this.order.indexOf(this.active) + step];
    if (next !== undefined) this.select(next, { scroll: true });
    else if (/^\d$/.test(event.key) && event.key <= count) this.choose(this.active, Number(event.key));
    else if (event.key === " " && !event.target.matches("button, summary, a")) {
      this.choose(this.active, (this.choices[this.active] + (event.shiftKey ? count : 1)) % (count + 1));
    } else if (event.key.toLowerCase() === "m") this.onMore?.(this.active);
    else return;
    event.preventDefault();
  }
}
