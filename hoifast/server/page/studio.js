// The page's controls. Whatever comes from the server is shown as text, never as HTML.

const $ = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const controls = $("form").elements;
const easel = new Easel($("canvas"), $("cursor"), () => ({ kind: controls.brush.value, width: $("width").value / 100 }));
let photo = null, running = null;

// Words. The server's messages are for programmers, and put the names of fields in backticks.

const LABELS = { image: "Photo", mask: "The painted area", object_mask: "Object's place" };
const MESSAGES = {
  unreachable: "The server cannot be reached. Check that it is running, then try again.",
  invalid_api_key: "That is not this server's key.",
  queue_full: "The server is busy. Try again in a moment.",
  moderation_blocked: "The safety checker flagged the picture, so it is not shown. Try another seed or prompt.",
  not_finite: "These settings gave no usable picture. Try another seed, or more steps.",
};
const labelOf = (name) => LABELS[name] ?? controls[name]?.labels?.[0].textContent.trim() ?? name;

function sentence(text) {
  const words = text.split("`").map((part, index) => (index % 2 ? `“${labelOf(part)}”` : part)).join("");
  return words[0].toUpperCase() + words.slice(1) + (words.endsWith(".") ? "" : ".");
}

function complain({ code, param, message }) {
  if (code === "invalid_api_key") return askForKey();
  if (param === "object" && message.includes("`placement`")) message = "`prompt` does not mention `object`: add it there, or clear `object`";
  const alert = $($("studio").hidden ? "connection" : "error"), control = controls[param];
  alert.textContent = MESSAGES[code] ?? sentence(message);
  control?.closest("details")?.setAttribute("open", "");
  control?.focus();
  alert.scrollIntoView({ block: "nearest" });
}

function askForKey() {
  $("connection").textContent = apiKey && MESSAGES.invalid_api_key;
  $("login").hidden = false;
  $("key").focus();
}

// The server and the task.

async function connect() {
  let model;
  try {
    [model] = (await (await call("v1/models")).json()).data;
  } catch (error) {
    $("model").textContent = error.code === "starting" ? "Waiting for the model…" : "Not connected";
    return error.code === "starting" ? setTimeout(connect, 1000) : complain(error);
  }
  $("connection").textContent = "";
  $("model").textContent = `${model.id} on the ${model.engine} engine`;
  $("login").hidden = true;
  $("studio").hidden = false;
  $("mini").hidden = model.id !== "mini";
  if (!model.has_adapter) for (const part of all(".adapter")) part.remove();
  controls.size.placeholder = `${model.native_size}x${model.native_size}`;
  controls.steps.max = model.limits.max_steps;
  for (const radio of controls.task) radio.parentElement.hidden = !model.tasks.includes(radio.value);
  for (const button of all("[data-reuse]")) button.hidden = !model.tasks.includes(button.dataset.reuse);
  choose(controls.task.value || model.tasks[0]);
}

function choose(task) {
  controls.task.value = task;
  controls.prompt.required = task !== "refine";
  controls.prompt.placeholder = task === "refine" ? "optional" : "a photo of a person riding a horse";
  if (task === "refine" && controls.brush.value === "place") controls.brush.value = "mask";
  $("go").textContent = document.querySelector("[name=task]:checked").parentElement.textContent;
  for (const part of all("[data-tasks]")) {
    part.hidden = !part.dataset.tasks.includes(task);
    for (const input of part.querySelectorAll("input")) input.disabled = part.hidden; // and so not sent
  }
}

async function setPhoto(file) {
  const chosen = (photo = { file });
  $("error").textContent = "";
  $("painting").hidden = true;
  try {
    const url = URL.createObjectURL(await preview(file));
    if (photo !== chosen) return; // another was chosen meanwhile
    $("photo").src = url;
    await $("photo").decode();
    easel.reset($("photo").naturalWidth, $("photo").naturalHeight);
    chosen.url = url;
    $("painting").hidden = false;
  } catch (error) {
    if (photo !== chosen) return;
    photo = null;
    $("file").value = "";
    complain(error);
  }
}

// One request.

function typedFields() {
  const invalid = [...controls].find((control) => !control.validity.valid);
  if (invalid) throw failure({ param: invalid.name, message: `\`${invalid.name}\`: ${invalid.title || invalid.validationMessage}` });
  const typed = [...new FormData($("form"))].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(typed.filter(([name, value]) => value && !["task", "brush"].includes(name)));
}

async function pictureFields(task) {
  if (task === "generate") return { draft: true };
  if (!photo?.url) throw failure({ message: photo ? "the photo is still loading" : "choose a photo first" });
  const masks = { mask: await easel.mask(), object_mask: task === "inpaint" && (await easel.mask({ placeOnly: true })) };
  return { image: photo.file, ...Object.fromEntries(Object.entries(masks).filter(([, mask]) => mask)) };
}

function pictureFrom(answer, typed, action, input) {
  const address = (base64) => base64 && URL.createObjectURL(pngFile(base64, "picture.png"));
  const seed = typed.seed ?? String(answer.seed); // a typed one may be too long for a JavaScript number
  const number = pictures.length + 1, file = pngFile(answer.b64_json, `hoifast-${number}-${action.toLowerCase()}-${seed}.png`);
  const settings = Object.entries({ ...typed, seed, size: answer.size }).map(([name, value]) => [labelOf(name), name === "fast" ? "on" : value]);
  return {
    name: `${number}. ${action}`,
    file,
    seed,
    settings: [...settings, ["Time", `${answer.timings.total.toFixed(1)} s`]],
    summary: answer.changed === false ? "Nothing was repaired." : sentence(answer.summary),
    warnings: answer.warnings.map(sentence),
    url: URL.createObjectURL(file),
    explanation: address(answer.explanation),
    before: answer.changed !== false && (input ?? address(answer.draft)),
  };
}

function setRunning(controller, status) {
  running = controller;
  $("go").ariaDisabled = Boolean(running); // a disabled button would lose the keyboard's focus
  $("cancel").hidden = $("bar").hidden = !running;
  $("bar").removeAttribute("value");
  $("status").textContent = status;
}

async function submit() {
  const task = controls.task.value, action = $("go").textContent, input = task === "generate" ? null : photo?.url;
  $("error").textContent = "";
  setRunning(new AbortController(), "Waiting…");
  try {
    const typed = typedFields(), fields = { ...typed, ...(await pictureFields(task)), stream: true, progress: true, explain: true };
    for await (const event of events(task, fields, running.signal)) {
      if (event.type.endsWith(".completed")) {
        remember(pictureFrom(event, typed, action, input));
        await $("result").querySelector("img").decode();
        $("viewer").scrollIntoView({ block: "nearest" });
        return setRunning(null, "Done.");
      }
      $("bar").value = event.step / event.steps;
      $("status").textContent = `${event.stage}: step ${event.step} of ${event.steps}`;
    }
    await unreachable();
  } catch (error) {
    const cancelled = running.signal.aborted;
    if (!cancelled) complain(error);
    setRunning(null, cancelled ? "Cancelled." : "");
  }
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  connect();
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  if (!running) submit();
};
controls.prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("cancel").onclick = () => running?.abort();
$("undo").onclick = () => easel.undo();
$("clear").onclick = () => easel.clear();
$("against").onchange = compare;
$("file").onchange = ({ target }) => target.files.length && setPhoto(target.files[0]);
$("reuse-seed").onclick = () => {
  controls.seed.value = shown.seed;
  controls.seed.focus();
};
for (const radio of controls.task) radio.onchange = () => choose(radio.value);
for (const idea of all("#ideas button")) {
  idea.onclick = () => (controls.prompt.value = `a photo of a person ${idea.textContent}`);
}
for (const button of all("[data-reuse]")) {
  button.onclick = () => {
    const chosen = new DataTransfer();
    chosen.items.add(shown.file);
    $("file").files = chosen.files;
    choose(button.dataset.reuse);
    setPhoto(shown.file);
    $("file").focus();
  };
}
connect();
