"use strict";
const ROWS_A_PAGE = 10, MOST_PRINTED = 2000;
const collator = new Intl.Collator("en", { numeric: true });
const count = (number) => number.toLocaleString("en");

// Children that are strings become text nodes, so a user's text is never read as markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function percent(share) {
  if (share > 0 && share < 1e-4) return "under 0.01%";
  return share > 0.999 && share < 1 ? "over 99.9%" : share.toLocaleString("en", { style: "percent", maximumSignificantDigits: 3 });
}

// A section's script adds kinds of cell here. Each has draw(value, query, listing), and may have key(value), by which
// it is searched and sorted. One that is wide gets a line of its own.
const cells = {};

function plainCell(value, form) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number" || !form) return String(value);
  return form === "%" ? percent(value) : form === "," ? count(value) : value.toFixed(Number(form[1]));
}

// The first click on a heading puts the greatest first, and the next the least. Blanks stay last either way.
function sortOnClick(heading, rows, key, show) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "descending" ? 1 : -1;
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
    rows.sort((a, b) => (key(a) === null) - (key(b) === null) || (key(a) === null ? 0 : sign * compare(key(a), key(b))));
    show();
  });
}

for (const table of document.querySelectorAll("table.sortable:has(tbody)")) {
  const rows = [...table.tBodies[0].rows];
  for (const heading of table.tHead.rows[0].cells) {
    const key = (row) => {
      const cell = row.cells[heading.cellIndex];
      return "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent || null;
    };
    sortOnClick(heading, rows, key, () => table.tBodies[0].append(...rows));
  }
}

// A search ignores case, spaces, line breaks (also those that JSON spells out) and the shapes of quotes and dashes.
function simplified(text) {
  const plain = text.normalize("NFKC").toLowerCase().replace(/[\s\u200b]|\\[nrt]/g, "");
  return plain.replace(/\\?["'`\u2018-\u201f\u00ab\u00bb]/g, "'").replace(/[\u2010-\u2015\u2212]/g, "-");
}

function startListing(listing) {
  const rows = JSON.parse(document.getElementById(`${listing.id}-rows`).textContent);
  const [table, search, status] = ["table", "input", "[role=status]"].map((name) => listing.querySelector(name));
  const columns = [...table.tHead.rows[0].cells].flatMap((heading, index) => {
    const kind = cells[heading.dataset.form];
    if (rows.every((row) => row[index] === null)) return heading.remove() ?? [];
    heading.classList.toggle("apart", Boolean(kind?.wide));
    heading.hidden = Boolean(kind && !kind.key);
    const key = (row) => (row[index] !== null && kind ? kind.key?.(row[index]) ?? null : row[index]);
    return { heading, index, kind, key };
  });
  const searched = new Map();
  const textOf = (row) => {
    const shown = columns.filter(({ heading, kind }) => kind || ["", "choice"].includes(heading.dataset.form));
    if (!searched.has(row)) searched.set(row, simplified(shown.map(({ key }) => key(row) ?? "").join("\0")));
    return searched.get(row);
  };

  function drawRow(row, query) {
    const line = element("tr");
    const body = element("tbody", {}, line);
    for (const { heading, index, kind } of columns) {
      const value = row[index];
      const content = value === null ? "" : kind ? kind.draw(value, query, listing) : plainCell(value, heading.dataset.form);
      const cell = element("td", { className: typeof value === "number" ? "number" : "" }, content);
      if (!kind?.wide) {
        cell.dataset.label = heading.textContent;
        line.append(cell);
      } else if (value !== null) {
        body.append(element("tr", {}, Object.assign(cell, { colSpan: columns.length, className: "apart" })));
      }
    }
    return body;
  }

  // Each column of choices gets a menu, which keeps only the rows with one value.
  const menus = columns.filter(({ heading }) => heading.dataset.form === "choice").map(({ heading, index }) => {
    const valueOf = (row) => (row[index] === null ? "" : plainCell(row[index]));
    const values = [...new Set(rows.map(valueOf))].filter(Boolean);
    const menu = element("select", { autocomplete: "off", onchange: () => show() }, new Option("all", ""), ...values.map((value) => new Option(value)));
    listing.querySelector(".controls").append(element("label", {}, `${heading.textContent} `, menu));
    return { title: heading.textContent, menu, valueOf };
  });
  function choose(choices) {
    search.value = "";
    for (const { title, menu } of menus) {
      const value = choices[title] ?? "";
      if (![...menu.options].some((option) => option.value === value)) menu.add(new Option(value));
      menu.value = value;
    }
    show();
  }

  let page = 0;
  const buttons = [...listing.querySelectorAll(".pager button")];
  function show(wanted = 0, size = ROWS_A_PAGE) {
    const query = simplified(search.value);
    const matching = query ? rows.filter((row) => textOf(row).includes(query)) : rows;
    const chosen = menus.map((one) => ({ ...one, value: one.menu.value })).filter(({ value }) => value);
    const found = matching.filter((row) => chosen.every(({ valueOf, value }) => valueOf(row) === value));
    const last = Math.max(0, Math.ceil(found.length / size) - 1);
    page = Math.min(Math.max(wanted, 0), last);
    const first = page * size;
    const shown = found.slice(first, first + size);
    for (const body of [...table.tBodies]) body.remove(); // The head stays, and so keeps the focus.
    table.append(...shown.map((row) => drawRow(row, query)));
    table.hidden = !found.length;
    for (const button of buttons) {
      button.parentNode.hidden = last === 0;
      button.ariaDisabled = page === (button.value < 0 ? 0 : last);
    }
    const { total, noun, file, noMatch } = listing.dataset;
    const where = chosen.length ? ` (${chosen.map(({ title, value }) => `${title}: ${value.replace(/\.$/, "")}`).join("; ")})` : "";
    const range = `Rows ${count(first + 1)} to ${count(first + shown.length)} of ${count(found.length)}`;
    const others = matching.length - found.length;
    status.textContent = [
      found.length ? `${range}${query ? " that match" : ""} are shown${where}.` : `No row matches${where}.`,
      query && others ? `With the menus set to all, ${count(others)} more would match.` : "",
      query && !found.length ? noMatch : "",
      rows.length < total
        ? `This page holds only the first ${count(rows.length)} of the ${count(Number(total))} ${noun}. All are in ${file}.`
        : `The rows are also in ${file}.`,
    ].filter(Boolean).join(" ");
  }

  for (const { heading, key } of columns) sortOnClick(heading, rows, key, show);
  buttons.forEach((button, number) => button.addEventListener("click", () => {
    show(page + Number(button.value));
    buttons[number % 2].focus({ preventScroll: true }); // The upper pair stands before the new rows.
    status.scrollIntoView({ block: "nearest" });
  }));
  search.addEventListener("input", () => show());
  for (const link of document.querySelectorAll(`a[data-choices][href="#${listing.id}"]`)) {
    link.addEventListener("click", () => choose(JSON.parse(link.dataset.choices)));
  }
  let pageOnScreen = 0;
  addEventListener("beforeprint", () => {
    pageOnScreen = page;
    show(0, MOST_PRINTED);
  });
  addEventListener("afterprint", () => show(pageOnScreen));
  choose(JSON.parse(listing.dataset.choices));
}
