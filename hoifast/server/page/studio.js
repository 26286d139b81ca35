// The page's controls when it is served by `hoifast serve`.

const options = all(".options input"), typedOptions = {}; // each task's, while another is chosen
let photo = null, running = null, chosenTask = null, retry = null;

// Words. The server's messages are for programmers, and put the names of fields in backticks.

const LABELS = { image: "Photo", mask: "The painted area", object_mask: "Object's place", fast: "Fast" };
const MESSAGES = {
  unreachable: "The server cannot be reached. Check that it is running, then try again.",
  invalid_api_key: "That is not this server's key.",
  queue_full: "The server is busy. Try again in a moment.",
  moderation_blocked: "The safety checker flagged the picture, so it is not shown. Try another seed or prompt.",
  not_finite: "These settings gave no usable picture. Try another seed, or more steps.",
};
const labelOf = (name) => LABELS[name] ?? controls[name]?.labels?.[0].firstChild.textContent.trim() ?? name;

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
  clearTimeout(retry);
  let model;
  try {
    [model] = (await (await call("v1/models")).json()).data;
  } catch (error) {
    $("model").textContent = "Not connected";
    if (error.code !== "starting") return complain(error);
  }
  $("connection").textContent = "";
  $("login").hidden = true;
  $("model").textContent = model ? `${model.id} on the ${model.engine} engine` : "Waiting for the model…";
  if (!model) return (retry = setTimeout(connect, 1000));
  $("studio").hidden = false;
  $("mini").hidden = model.id !== "mini";
  if (!model.has_adapter) for (const part of all(".adapter")) part.remove();
  $("lora-sets").hidden = !model.lora_sets?.length;
  if (controls.lora_set.length === 1) controls.lora_set.append(...(model.lora_sets ?? []).map((name) => new Option(name, name)));
  controls.size.placeholder = `${model.native_size}x${model.native_size}`;
  controls.steps.max = model.limits.max_steps;
  for (const radio of controls.task) radio.parentElement.hidden = !model.tasks.includes(radio.value);
  for (const button of all("[data-reuse]")) button.hidden = !model.tasks.includes(button.dataset.reuse);
  choose(controls.task.value || model.tasks[0]);
}

function fill(inputs, values) {
  for (const input of inputs) {
    if (input.type === "checkbox") input.checked = input.name in values;
    else input.value = values[input.name] ?? "";
  }
  countOptions();
}

const optionsSet = () => options.filter((input) => (input.type === "checkbox" ? input.checked : input.value));
const countOptions = () => ($("options-set").textContent = optionsSet().length ? `(${optionsSet().length} set)` : "");

function choose(task) {
  typedOptions[chosenTask] = Object.fromEntries(optionsSet().map(({ name, value }) => [name, value]));
  fill(options, typedOptions[task] ?? {});
  controls.task.value = chosenTask = task;
  controls.prompt.required = task !== "refine";
  controls.prompt.placeholder = task === "refine" ? "optional" : "a photo of a person riding a horse";
  if (task === "refine" && controls.brush.value === "place") controls.brush.value = "mask";
  $("go").textContent = document.querySelector("[name=task]:checked").parentElement.textContent;
  for (const part of all("[data-tasks]")) {
    part.hidden = !part.dataset.tasks.includes(task);
    for (const input of part.querySelectorAll("input")) input.disabled = part.hidden; // and so not sent
  }
}

async function setPhoto(file, strokes) {
  const chosen = (photo = { file }), list = new DataTransfer();
  list.items.add(file);
  $("file").files = list.files;
  $("error").textContent = "";
  $("painting").hidden = true;
  try {
    const url = URL.createObjectURL(await preview(await contentOf(file)));
    if (photo !== chosen) return; // another was chosen meanwhile
    $("photo").src = url;
    await $("photo").decode();
    easel.reset($("photo").naturalWidth, $("photo").naturalHeight, strokes);
    chosen.url = url;
    $("painting").hidden = false;
  } catch (error) {
    if (photo !== chosen) return;
    dropPhoto();
    complain(error);
  }
}

function dropPhoto() {
  photo = null;
  $("file").value = ""; // or choosing the same name again would be no change
  $("painting").hidden = true;
}

// A browser refuses to read a file that has changed since it was chosen, and `fetch` would blame the network.
async function contentOf(file) {
  try {
    return new File([await file.arrayBuffer()], file.name, file);
  } catch {
    if (photo?.file === file) dropPhoto();
    throw failure({ message: "the photo has been saved again or moved: choose the photo again" });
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
  const wanted = Object.entries({ ...masks, return_candidates: task === "refine" }).filter(([, value]) => value);
  return { image: await contentOf(photo.file), ...Object.fromEntries(wanted) };
}

function pictureFrom(answer, form, action, input) {
  const { typed } = form;
  const address = (base64) => base64 && URL.createObjectURL(pngFile(base64, "picture.png"));
  const seed = typed.seed ?? String(answer.seed); // a typed one may be too long for a JavaScript number
  const number = pictures.length + 1, file = pngFile(answer.b64_json, `hoifast-${number}-${action.toLowerCase()}-${seed}.png`);
  const settings = Object.entries({ ...typed, seed, size: answer.size }).map(([name, value]) => [labelOf(name), name === "fast" ? "on" : value]);
  return {
    name: `${number}. ${action}`,
    file,
    seed,
    form,
    settings: [...settings, ["Time", `${answer.timings.total.toFixed(1)} s`]],
    summary: answer.summary === "unchanged" ? "Nothing was repaired." : sentence(answer.summary),
    warnings: answer.warnings.map(sentence),
    url: URL.createObjectURL(file),
    explanation: address(answer.explanation),
    before: answer.changed !== false && (input ?? address(answer.draft)),
  };
}

async function withCandidates(picture, stored, input) {
  if (!stored) return picture;
  const choices = stored.regions.map(({ chosen }) => chosen), candidates = new Blob([JSON.stringify(stored)]);
  return { ...picture, first: picture, input, candidates, sheet: await decodeSheet(stored), choices, saved: choices };
}

function setRunning(controller, status) {
  running = controller;
  $("go").ariaDisabled = Boolean(running); // a disabled button would lose the keyboard's focus
  if (document.activeElement === $("cancel")) $("go").focus();
  $("cancel").hidden = $("bar").hidden = !running;
  $("bar").removeAttribute("value");
  $("status").textContent = status;
}

async function submit() {
  const task = controls.task.value, action = $("go").textContent, input = task === "generate" ? null : photo?.url;
  $("error").textContent = "";
  setRunning(new AbortController(), "Waiting…");
  try {
    const form = { task, typed: typedFields(), photo: input && photo.file, strokes: [...easel.strokes] };
    const fields = { ...form.typed, ...(await pictureFields(task)), stream: true, progress: true, explain: true };
    for await (const event of events(task, fields, running.signal)) {
      if (event.type.endsWith(".completed")) {
        remember(await withCandidates(pictureFrom(event, form, action, input), event.candidates, input));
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
$("form").oninput = countOptions;
$("cancel").onclick = () => running?.abort();
$("against").onchange = compare;
$("file").onchange = ({ target }) => target.files.length && setPhoto(target.files[0]);
$("reuse-seed").onclick = () => {
  const { task, typed, photo: file, strokes } = shown.form;
  choose(task);
  fill(all("#form [name]:not([type=radio])"), { ...typed, seed: shown.seed });
  if (file) setPhoto(file, strokes);
  controls.seed.focus();
};
for (const radio of controls.task) radio.onchange = () => choose(radio.value);
for (const idea of all("#ideas button")) {
  idea.onclick = () => (controls.prompt.value = `a photo of a person ${idea.textContent}`);
}
for (const button of all("[data-reuse]")) {
  button.onclick = () => {
    choose(button.dataset.reuse);
    setPhoto(shown.file);
    $("file").focus();
  };
}
connect();
