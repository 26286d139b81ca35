// Painting over a photo, by mouse, pen, finger or keyboard. The canvas is redrawn from a list of strokes.

const COLOURS = { mask: "#e69f00", place: "#0072b2", erase: "#000" };
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STEP = 0.02; // of the photo's side

class Easel {
  // `brush()` gives the current `kind`, a key of COLOURS, and `width`, as a share of the photo's.
  // `cursor` is the element that shows where the keyboard's brush is.
  constructor(canvas, cursor, brush) {
    Object.assign(this, { canvas, cursor, brush, strokes: [], current: null, keyboard: [0.5, 0.5] });
    this.context = canvas.getContext("2d", { willReadFrequently: true });
    const at = (event) => {
      const box = canvas.getBoundingClientRect();
      return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
    };
    canvas.onpointerdown = (event) => {
      if (!event.isPrimary || event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.begin(at(event));
    };
    canvas.onpointermove = (event) => event.isPrimary && this.current && this.extend(at(event));
    canvas.onpointerup = (event) => event.isPrimary && this.end();
    canvas.onpointercancel = (event) => event.isPrimary && this.current && this.undo(); // it was a pinch
    canvas.onkeydown = (event) => this.press(event);
    canvas.onkeyup = (event) => event.key === "Shift" && this.end();
    canvas.onfocus = () => this.showCursor();
  }

  reset(width, height, strokes = []) {
    Object.assign(this.canvas, { width, height });
    this.canvas.parentElement.style.setProperty("--aspect", width / height);
    this.strokes = [...strokes];
    this.draw();
  }

  begin(point) {
    this.strokes.push((this.current = { ...this.brush(), points: [] }));
    this.extend(point);
  }

  extend(point) {
    this.current.points.push(point);
    this.draw();
  }

  end() {
    this.current = null;
  }

  clear() {
    this.strokes.push({ kind: "clear" });
    this.draw();
  }

  undo() {
    this.end();
    this.strokes.pop();
    this.draw();
  }

  press(event) {
    if (event.key === "z" && (event.ctrlKey || event.metaKey)) this.undo();
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    if (event.shiftKey && !this.current) this.begin(this.keyboard);
    this.keyboard = this.keyboard.map((share, axis) => Math.min(1, Math.max(0, share + KEY_STEP * ARROWS[event.key][axis])));
    if (event.shiftKey) this.extend(this.keyboard);
    this.showCursor();
  }

  showCursor() {
    const [left, top, width] = [...this.keyboard, this.brush().width].map((share) => `${100 * share}%`);
    Object.assign(this.cursor.style, { left, top, width });
  }

  draw() {
    const { canvas, context } = this;
    context.reset();
    for (const { kind, width, points } of this.strokes.slice(this.strokes.findLastIndex((each) => each.kind === "clear") + 1)) {
      const erasing = kind === "erase"; // a little wider, so that it leaves no rim
      context.globalCompositeOperation = erasing ? "destination-out" : "source-over";
      context.lineWidth = width * canvas.width + (erasing ? 4 : 0);
      Object.assign(context, { strokeStyle: COLOURS[kind], lineCap: "round", lineJoin: "round" });
      context.beginPath();
      context.moveTo(points[0][0] * canvas.width + 0.01, points[0][1] * canvas.height); // a line of no length draws no dot
      for (const [x, y] of points) context.lineTo(x * canvas.width, y * canvas.height);
      context.stroke();
    }
  }

  // A PNG that is white where anything was painted, or only where the object's place was. null if that is nowhere.
  async mask({ placeOnly = false } = {}) {
    const { width, height } = this.canvas, image = this.context.getImageData(0, 0, width, height), { data } = image;
    let any = false;
    for (let red = 0; red < data.length; red += 4) {
      const inside = data[red + 3] >= 128 && (!placeOnly || data[red + 2] > data[red]);
      data[red] = data[red + 1] = data[red + 2] = inside ? 255 : 0;
      data[red + 3] = 255;
      any ||= inside;
    }
    if (!any) return null;
    const sheet = new OffscreenCanvas(width, height);
    sheet.getContext("2d").putImageData(image, 0, 0);
    return sheet.convertToBlob({ type: "image/png" });
  }
}

const easel = new Easel($("canvas"), $("cursor"), () => ({ kind: controls.brush.value, width: $("width").value / 100 }));
$("undo").onclick = () => easel.undo();
$("clear").onclick = () => easel.clear();
