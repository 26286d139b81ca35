// The page's controls when it is served by `hoifast review`.

const NEAR = [0, 1, 2, 3, -1, -2]; // the pictures that are kept ready, counted from the one that is shown
const SWIPE = 60; // pixels
const picker = new Picker($("picker"), { ownsKeys: true, onChoose: choose, onMore: (region) => repaint({ region }), onSelect: outline });
const undoable = []; // [picture, its earlier choices]
// Each has an `id`, a `name` and an `outcome`. Once loaded it has a `sheet`, a `prompt`, its `choices` and those `saved`.
let pictures = [], position = 0, shown = null, saving = Promise.resolve(), unsaved = 0, repainting = false;

function complain({ code, message }) {
  const text = code === "unreachable" ? "the review has stopped: run hoifast review again" : message;
  $("error").textContent = `${text[0].toUpperCase()}${text.slice(1)}.`;
  $("status").textContent = "";
}

async function take(picture, { candidates, choices, prompt }) {
  const sheet = await decodeSheet(candidates);
  // The page's own choices may be newer than the answer.
  const merged = (own) => choices.map((number, index) => own?.[index] ?? number);
  Object.assign(picture, { sheet, prompt: picture.prompt ?? prompt, choices: merged(picture.choices), saved: merged(picture.saved) });
}

function load(picture) {
  picture.loading ??= call(`pictures/${picture.id}`).then(async (answer) => take(picture, await answer.json()));
  return picture.loading.catch((error) => {
    picture.loading = null;
    throw error;
  });
}

async function go(index) {
  const picture = pictures[index];
  if (!picture) return;
  $("pictures").selectedIndex = position = index;
  $("previous").ariaDisabled = index === 0;
  $("next").ariaDisabled = index === pictures.length - 1;
  history.replaceState(null, "", `#${picture.id}`);
  shown = null; // no key may act on a picture that is not seen yet
  $("review").ariaBusy = true;
  const error = await load(picture).then(() => null, (error) => error);
  if (position !== index) return;
  $("review").ariaBusy = false;
  const wasHidden = $("review").hidden;
  $("review").hidden = Boolean(error);
  if (error) return complain(error);
  if (wasHidden) $("error").textContent = ""; // any other error, such as a failed save, must still be read
  if (!unsaved && !repainting) $("status").textContent = ""; // it spoke of another picture
  shown = picture;
  controls.prompt.value = picture.prompt;
  $("before").ariaPressed = false;
  easel.reset(picture.sheet.preview.image.width, picture.sheet.preview.image.height);
  setPainting(false);
  draw();
  scrollTo(0, 0);

  const near = NEAR.map((step) => pictures[index + step]).filter(Boolean);
  for (const each of pictures) if (each.loading && !near.includes(each)) each.loading = each.sheet = null;
  for (const each of near) if (position === index) await load(each).catch(() => {});
}

function draw() {
  const { sheet, choices } = shown, isBefore = $("before").ariaPressed === "true";
  drawChoices($("photo"), sheet, sheet.preview, isBefore ? [] : choices, 1024);
  picker.show(sheet, choices);
  const changed = sheet.regions.filter((_, index) => choices[index]).map(({ name }) => name);
  const rest = sheet.regions.length ? "" : ". It has no candidates: paint a spot to get some";
  $("summary").textContent = `${outcomeOf(shown)}${changed.length ? `. Changed: ${[...new Set(changed)].join(", ")}` : rest}.`;
  $("warnings").replaceChildren(...(shown.warnings ?? []).map((text) => element("li", {}, text)));
  $("undo-choice").ariaDisabled = !undoable.length;
  const option = $("pictures").options[position], title = titleOf(shown, position);
  if (option.textContent !== title) option.text = title; // a change lays the whole list out again
}

function outcomeOf({ outcome, by_eye, sheet, choices }) {
  return (sheet ? sheet.regions.some(({ chosen }, index) => chosen !== choices[index]) : by_eye) ? "chosen by eye" : outcome;
}

const titleOf = (picture, index) => `${index + 1} of ${pictures.length} · ${picture.name} · ${outcomeOf(picture)}`;

function outline(index) {
  const box = picker.sheet?.regions[index]?.box;
  $("outline").hidden = !box;
  if (!box) return;
  const [, , width, height] = picker.sheet.preview.box;
  const shares = [box[1] / height, 1 - box[2] / width, 1 - box[3] / height, box[0] / width];
  $("outline").style.inset = shares.map((share) => `${100 * Math.max(0, share)}%`).join(" ");
}

// Choices show at once, and are saved in order. A later one replaces any that still waits.

function choose(choices) {
  if (!shown) return;
  undoable.push([shown, shown.choices]);
  $("before").ariaPressed = false;
  save(shown, choices);
}

function save(picture, choices) {
  picture.choices = choices;
  if (picture === shown) draw();
  $("error").textContent = "";
  $("status").textContent = "Saving…";
  unsaved++;
  saving = saving.then(async () => {
    const wanted = picture.choices, body = JSON.stringify(wanted);
    try {
      if (body !== JSON.stringify(picture.saved)) {
        await call(`pictures/${picture.id}/choices`, { method: "PUT", body, headers: { "Content-Type": "application/json" } });
      }
      picture.saved = picture.saved.map((number, index) => wanted[index] ?? number);
      if (unsaved === 1) $("status").textContent = "Saved.";
    } catch (error) {
      picture.choices = picture.saved;
      if (picture === shown) draw();
      complain(error);
      $("error").prepend(`Your choice for ${picture.name} was not saved. `);
    }
    unsaved--;
  });
}

async function undo() {
  if (!undoable.length) return;
  const [picture, earlier] = undoable.pop();
  if (picture !== shown) await Promise.race([go(pictures.indexOf(picture)), load(picture)]);
  save(picture, picture.choices.map((_, index) => earlier[index] ?? 0));
}

// Repaints. The first one loads the model.

function setPainting(on) {
  $("paint").ariaPressed = on;
  $("canvas").hidden = $("painting").hidden = $("go").hidden = !on;
  if (on) $("canvas").focus({ preventScroll: true });
}

async function repaint(target) {
  const picture = shown, { prompt, strength } = controls;
  if (!picture || repainting) return;
  if (!strength.validity.valid) return complain({ message: "the strength should be from 0.05 to 1" });
  repainting = true;
  $("bar").hidden = false;
  $("error").textContent = "";
  $("status").textContent = "Repainting… The first time, the model must load.";
  try {
    const fields = { ...target, prompt: prompt.value, ...(strength.value && { strength: strength.value }) };
    const answer = await (await call(`pictures/${picture.id}/candidates`, { method: "POST", ...asForm(fields) })).json();
    await take(picture, answer);
    picture.warnings = answer.warnings;
    $("status").textContent = `New candidates for ${picture.name}.`;
    if (picture === shown) {
      if (target.mask) easel.clear(), setPainting(false);
      draw();
      picker.select(target.region ?? picture.choices.length - 1, { scroll: true });
    }
  } catch (error) {
    complain(error);
  }
  repainting = false;
  $("bar").hidden = true;
}

// Keys, clicks and touches.

const KEYS = { arrowleft: "previous", arrowright: "next", u: "undo-choice", p: "paint", b: "before", z: "zoom" };
addEventListener("keydown", (event) => {
  if (!isShortcut(event)) return;
  const key = event.key.toLowerCase();
  if (key === "escape") setPainting(false);
  else if (key === "enter" && event.target === $("canvas")) $("form").requestSubmit();
  else if (KEYS[key]) $(KEYS[key]).click();
  else return;
  event.preventDefault();
});
$("previous").onclick = () => go(position - 1);
$("next").onclick = () => go(position + 1);
$("pictures").onchange = ({ target }) => (go(target.selectedIndex), target.blur());
$("undo-choice").onclick = undo;
$("paint").onclick = () => setPainting($("canvas").hidden);
$("before").onclick = () => {
  $("before").ariaPressed = $("before").ariaPressed !== "true";
  if (shown) draw();
};
$("zoom").onclick = () => {
  $("zoom").ariaPressed = $("zoom").ariaPressed !== "true";
  if (!shown || !picker.rows.length) return;
  draw();
  picker.select(picker.active, { scroll: true });
};
controls.prompt.oninput = () => shown && (shown.prompt = controls.prompt.value);
$("form").onsubmit = async (event) => {
  event.preventDefault();
  const mask = await easel.mask();
  if (mask) repaint({ mask });
  else complain({ message: "paint what should change first" });
};
$("photo").onpointerdown = (down) => {
  if (!down.isPrimary) return;
  $("photo").onpointerup = (up) => {
    const moved = up.clientX - down.clientX, { clientWidth, clientHeight } = $("photo");
    if (!up.isPrimary || !shown) return;
    if (Math.abs(moved) > SWIPE) return go(position - Math.sign(moved));
    // A tap selects the region whose middle is nearest.
    const [, , width, height] = shown.sheet.preview.box, x = (up.offsetX / clientWidth) * width, y = (up.offsetY / clientHeight) * height;
    const distances = shown.sheet.regions.map(({ box }) => Math.hypot(box[0] + box[2] - 2 * x, box[1] + box[3] - 2 * y));
    if (distances.length) picker.select(distances.indexOf(Math.min(...distances)), { scroll: true });
  };
};
onbeforeunload = (event) => void (unsaved && event.preventDefault());

try {
  pictures = await (await call("pictures")).json();
  $("pictures").append(...pictures.map((picture, index) => new Option(titleOf(picture, index))));
  go(Math.max(0, pictures.findIndex(({ id }) => `#${id}` === location.hash)));
} catch (error) {
  complain(error);
}
