// The page's controls. Whatever comes from the server is shown as text, never as HTML.

const $ = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const controls = $("form").elements;
const layers = { mask: new Layer($("mask"), "#e69f00"), object_mask: new Layer($("place"), "#0072b2") };
let photo = null, result = null, running = null;

function complain(message = "") {
  $("error").textContent = message && `${message[0].toUpperCase()}${message.slice(1)}.`;
  if (message) $("error").scrollIntoView({ block: "nearest" });
}

function show(image, file) {
  URL.revokeObjectURL(image.src);
  return (image.src = URL.createObjectURL(file));
}

async function connect() {
  let model;
  try {
    [model] = (await (await call("v1/models")).json()).data;
  } catch (error) {
    $("login").hidden = error.status !== 401;
    $("model").textContent = error.status === 503 ? "Waiting for the model…" : "Not connected";
    if (error.status === 503) setTimeout(connect, 1000);
    else if (error.status !== 401) complain(error.message);
    else if (apiKey) complain("that is not this server's key");
    return;
  }
  complain();
  $("model").textContent = `${model.id} on the ${model.engine} engine`;
  $("login").hidden = true;
  $("studio").hidden = false;
  $("mini").hidden = model.id !== "mini";
  $("place-brush").hidden = !model.has_adapter;
  controls.size.placeholder = `${model.native_size}x${model.native_size}`;
  controls.steps.max = model.limits.max_steps;
  for (const radio of controls.task) radio.parentElement.hidden = !model.tasks.includes(radio.value);
  for (const button of all("[data-reuse]")) button.hidden = !model.tasks.includes(button.dataset.reuse);
  choose(model.tasks[0]);
}

function choose(task) {
  controls.task.value = task;
  $("go").textContent = document.querySelector("[name=task]:checked").parentElement.textContent;
  for (const part of all("[data-tasks]")) {
    part.hidden = !part.dataset.tasks.includes(task);
    for (const input of part.querySelectorAll("input")) input.disabled = part.hidden; // and so not sent
  }
}

async function setPhoto(file) {
  complain();
  photo = null;
  show($("photo"), file);
  try {
    await $("photo").decode();
    photo = file;
  } catch {
    complain(`this browser cannot show ${file.name}: choose a PNG, JPEG or WebP picture`);
  }
  $("easel").hidden = !photo;
  clearLayers();
}

function clearLayers() {
  for (const layer of Object.values(layers)) layer.reset($("photo").naturalWidth, $("photo").naturalHeight);
}

async function fieldsFor(task) {
  const typed = [...new FormData($("form"))].filter(([name, value]) => value && !["task", "brush"].includes(name));
  const fields = { ...Object.fromEntries(typed), stream: true, progress: true, explain: true };
  if (task === "generate") return fields;
  if (!photo) throw new Error("choose a photo first");
  for (const [name, layer] of task === "inpaint" ? Object.entries(layers) : []) {
    const mask = await layer.mask();
    if (mask) fields[name] = mask;
  }
  if (task === "inpaint" && !fields.mask) throw new Error("paint over the part of the photo to change");
  return { ...fields, image: photo };
}

function present(picture) {
  result = pngFile(picture.b64_json, `hoifast-${picture.seed}.png`);
  Object.assign($("download"), { href: show($("result"), result), download: result.name });
  $("enlarge").href = show($("explanation"), pngFile(picture.explanation, "explanation.png"));
  const scores = (picture.rounds ?? []).flatMap((round) => round.score?.toFixed(3) ?? []);
  const facts = [picture.size, `seed ${picture.seed}`, `${picture.timings.total.toFixed(1)} s`];
  if (scores.length) facts.push(`score ${scores.join(" → ")}`);
  $("facts").textContent = facts.join(" · ");
  const item = (text) => Object.assign(document.createElement("li"), { textContent: text });
  $("warnings").replaceChildren(...picture.warnings.map(item));
  $("empty").hidden = true;
  $("outcome").hidden = false;
}

function setRunning(controller, status) {
  running = controller;
  $("go").disabled = Boolean(running);
  $("cancel").hidden = $("bar").hidden = !running;
  $("bar").removeAttribute("value");
  $("status").textContent = status;
}

async function submit() {
  const task = controls.task.value;
  complain();
  setRunning(new AbortController(), "Waiting…");
  try {
    for await (const event of events(task, await fieldsFor(task), running.signal)) {
      if (event.type.endsWith(".completed")) {
        present(event);
        return setRunning(null, "Done.");
      }
      $("bar").value = event.step / event.steps;
      $("status").textContent = `${event.stage}: step ${event.step} of ${event.steps}`;
    }
    throw new Error("the connection ended before the picture came");
  } catch (error) {
    const cancelled = running.signal.aborted;
    if (!cancelled) complain(error.message);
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
$("clear").onclick = clearLayers;
$("file").onchange = ({ target }) => target.files.length && setPhoto(target.files[0]);
for (const radio of controls.task) radio.onchange = () => choose(radio.value);
for (const idea of all("#ideas button")) {
  idea.onclick = () => (controls.prompt.value = `a photo of a person ${idea.textContent}`);
}
for (const button of all("[data-reuse]")) {
  button.onclick = () => {
    const chosen = new DataTransfer();
    chosen.items.add(result);
    $("file").files = chosen.files;
    choose(button.dataset.reuse);
    setPhoto(result);
  };
}
onStrokes($("place"), (from, to) => {
  const brush = controls.brush.value, share = $("width").value / 100;
  layers.mask.stroke(from, to, share, brush === "erase"); // the object's place is repainted too
  if (brush !== "mask") layers.object_mask.stroke(from, to, share, brush === "erase");
});
connect();
