const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

for (const viewer of document.querySelectorAll(".delta")) {
  const palette = new Uint32Array(bytes(viewer.dataset.palette).buffer);
  const paint = (canvas, pixels) => canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), canvas.width), 0, 0);
  const slider = viewer.querySelector("input");
  const rows = [...viewer.querySelectorAll(".maps")].map((row) => [row, bytes(row.dataset.delta)]);
  const draw = () => {
    viewer.querySelector("output").value = slider.ariaValueText = `L${slider.value}`;
    for (const [row, levels] of rows) {
      row.querySelectorAll("canvas").forEach((canvas, index) => {
        const size = canvas.width * canvas.height;
        const start = (index * (Number(slider.max) + 1) + slider.valueAsNumber) * size;
        paint(canvas, Uint32Array.from(levels.subarray(start, start + size), (level) => palette[level]));
      });
    }
  };
  paint(viewer.querySelector(".bar canvas"), palette);
  slider.addEventListener("input", draw);
  draw();
}
