const GIVEN_SHOWN = 240, WRITTEN_SHOWN = 1200; // characters, until the reader asks for all

cells.quote = {
  wide: true,
  key: ([text, , , , , , own]) => `${text}\0${own ?? ""}`,
  draw(quote, query, listing, whole = Boolean(query)) {
    const [text, given, leftOut, lengths, percents, wrong, own] = quote;
    const characters = Array.from(text);
    const from = whole ? 0 : Math.max(0, given - GIVEN_SHOWN);
    const to = whole ? characters.length : Math.min(characters.length, given + WRITTEN_SHOWN);
    const piece = (start, end) => characters.slice(start, end).join("");
    const written = element("pre", { className: "written" });
    let place = given;
    for (let number = 0; number < lengths.length && place + lengths[number] <= to; number++) {
      const token = element("span", {}, piece(place, (place += lengths[number])));
      if (percents[number] !== null) {
        token.className = wrong.includes(number) ? "token wrong" : "token";
        token.title = `${percents[number]}%`;
        token.style.setProperty("--chance", percents[number] / 100);
        // A frame around a line break or a part of a character would not show.
        if (wrong.includes(number) && !/[^\r\n]/.test(token.textContent)) token.prepend("\u00a0");
      }
      written.append(token);
    }
    written.append(piece(place, to), to < characters.length || leftOut ? "\u2026" : "");
    const label = (title) => element("span", { className: "note" }, title);
    const before = element("pre", { className: "given" }, from ? "\u2026" : "", piece(from, given));
    const drawn = element("div", { className: "quote", tabIndex: -1 });
    if (given) drawn.append(label("Asked"), before);
    drawn.append(label(wrong.length || own !== null ? "The record has" : given ? "The model wrote" : "The text"), written);
    if (own !== null) drawn.append(label("The model wrote"), element("pre", { className: "own" }, own));
    if (from || to < characters.length) {
      const onclick = () => {
        const all = this.draw(quote, query, listing, true);
        drawn.replaceWith(all);
        all.focus();
      };
      drawn.append(element("button", { type: "button", onclick }, "Show all"));
    } else if (leftOut) {
      drawn.append("", label(""), label(`The last ${count(leftOut)} characters are only in the table's file, and are not searched.`));
    }
    return drawn;
  },
};

cells.map = {
  wide: true,
  draw([tokens, digits]) {
    const kinds = [["", "not tested"], ["clear", "no hit"], ["near", "near miss"], ["guess", "Guess"], ["recall", "Recall"]];
    const token = (part) => count(Math.round((part * tokens) / digits.length));
    const parts = [...digits.matchAll(/(.)\1*/g)].map(({ 0: run, index }) => {
      const [className, name] = kinds[run[0]];
      const part = element("span", { className, title: `Tokens ${token(index)} to ${token(index + run.length)}: ${name}` });
      part.style.flexGrow = run.length;
      return part;
    });
    const strip = element("div", { className: "strip", role: "img", ariaLabel: parts.map((part) => part.title).join(". ") }, ...parts);
    const ends = ["token 0", `token ${count(tokens)}`].map((text) => element("small", {}, text));
    return element("div", {}, strip, element("div", { className: "ends" }, ...ends));
  },
};
