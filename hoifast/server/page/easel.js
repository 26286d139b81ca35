// Painting over a photo. Each layer has the photo's own pixels, however large it is shown.

class Layer {
  constructor(canvas, colour) {
    Object.assign(this, { canvas, colour, context: canvas.getContext("2d", { willReadFrequently: true }) });
  }

  reset(width, height) {
    Object.assign(this.canvas, { width, height });
  }

  // `from` and `to` are pointer events, and `share` is the brush's width over the photo's.
  stroke(from, to, share, erasing) {
    const { canvas, context } = this, box = canvas.getBoundingClientRect(), zoom = canvas.width / box.width;
    const at = (event) => [(event.clientX - box.left) * zoom, (event.clientY - box.top) * zoom];
    context.globalCompositeOperation = erasing ? "destination-out" : "source-over";
    Object.assign(context, { strokeStyle: this.colour, lineWidth: share * canvas.width, lineCap: "round" });
    context.beginPath();
    context.moveTo(...at(from));
    context.lineTo(at(to)[0] + 0.01, at(to)[1]); // a line of no length draws no dot
    context.stroke();
  }

  // A mask as OpenAI has it, transparent where this was painted. null if nothing was.
  async mask() {
    const { width, height } = this.canvas;
    if (!this.context.getImageData(0, 0, width, height).data.some(Boolean)) return null;
    const sheet = new OffscreenCanvas(width, height), context = sheet.getContext("2d");
    context.fillRect(0, 0, width, height);
    context.globalCompositeOperation = "destination-out";
    context.drawImage(this.canvas, 0, 0);
    return sheet.convertToBlob({ type: "image/png" });
  }
}

// Calls `draw(from, to)` while a mouse, pen or finger is down on `surface`.
function onStrokes(surface, draw) {
  let last = null;
  surface.onpointerdown = (event) => {
    if (event.button !== 0) return;
    surface.setPointerCapture(event.pointerId);
    draw((last = event), event);
  };
  surface.onpointermove = (event) => {
    if (!last) return;
    draw(last, event);
    last = event;
  };
  surface.onpointerup = surface.onpointercancel = () => (last = null);
}
