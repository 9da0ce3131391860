"use strict";
const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

for (const viewer of document.querySelectorAll(".delta")) {
  const palette = new Uint32Array(bytes(viewer.dataset.palette).buffer);
  const slider = viewer.querySelector("input");
  const rows = [...viewer.querySelectorAll(".maps")].map((row) => [row, bytes(row.dataset.delta)]);
  const draw = () => {
    viewer.querySelector("output").value = slider.value;
    for (const [row, cells] of rows) {
      row.querySelectorAll("canvas").forEach((canvas, index) => {
        const size = canvas.width * canvas.height;
        const start = (index * Number(slider.max) + slider.valueAsNumber - 1) * size;
        const pixels = Uint32Array.from(cells.subarray(start, start + size), (level) => palette[level]);
        canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), canvas.width), 0, 0);
      });
    }
  };
  slider.addEventListener("input", draw);
  draw();
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "descending" ? 1 : -1;
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const key = (row) => row.cells[heading.cellIndex].dataset.value ?? row.cells[heading.cellIndex].textContent;
    const compare = (a, b) => (Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    // Blanks stay last either way.
    body.append(...[...body.rows].sort((a, b) => (key(a) === "") - (key(b) === "") || sign * compare(key(a), key(b))));
  });
}
