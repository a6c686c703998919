// Finds nodes, tensors, ports and kernels by any part of their name.

const MOST_MATCHES = 50;

/** The IR writes `/a/b:0` as `%a.b.0`, so all punctuation counts as one dot. */
const dotted = (text) => text.replace(/[^\p{L}\p{N}]+/gu, ".");
const caseless = (text) => text.normalize("NFC").toLowerCase();
const bare = (text) => dotted(text).replace(/^\.|\.$/g, "");

function searchEntries(report) {
  const { steps, nodes, kernels, readers, writers, ports } = report;
  const tensors = [...new Set([...writers.keys(), ...readers.keys()])];
  const atTensor = (name) => producerOf(report, name) ?? readerOf(report, name);
  const entry = (kind, name, find, hasCode = true) => {
    const text = caseless(`${kind} ${name}`);
    return { kind, name, find, hasCode, text, dots: dotted(` ${text} `) };
  };
  return [
    ...steps.filter((step) => step.name).map((s) => entry(s.kind, s.name, () => ({ step: s }))),
    ...nodes.map((node) =>
      entry(node.operator, node.name, () => atNode(report, node), node.steps.length > 0),
    ),
    ...tensors
      .filter((name) => !ports.input.has(name))
      .map((name) => entry("tensor", name, () => atTensor(name))),
    ...[...kernels.values()].map((kernel) =>
      entry("kernel", kernel.name, () => ({ step: kernel.steps[0], kernel })),
    ),
  ];
}

/** The entries that hold each word of the query. Those that have it as it was typed come first. */
function matching(entries, query) {
  const words = query.split(/\s+/);
  const plain = query.replace(/^%|\$\d+$/g, "");
  const loose = plain.split(/\s+|\.\.\./).map(dotted);
  const isLoose = bare(plain) !== "";
  const ranked = [];
  for (const entry of entries) {
    const isTyped = words.every((word) => entry.text.includes(word));
    if (!isTyped && !(isLoose && loose.every((word) => entry.dots.includes(word)))) continue;
    const name = caseless(entry.name);
    const rank = 8 * (name === query) + 4 * (bare(name) === bare(plain)) + 2 * isTyped;
    ranked.push({ entry, rank: rank + entry.hasCode });
  }
  return ranked.sort((a, b) => b.rank - a.rank).map(({ entry }) => entry);
}

function startSearch(report, choose) {
  const [field, list, entries] = [byId("search"), byId("matches"), searchEntries(report)];

  function row({ kind, name, find, hasCode }) {
    const button = html(
      "button",
      { class: "row" },
      html("b", {}, kind),
      html("span", {}, breakable(name)),
      html("small", {}, hasCode ? "" : "no code of its own"),
    );
    button.onclick = () => {
      list.hidden = true;
      choose(find());
    };
    return button;
  }

  field.oninput = field.onfocus = () => {
    const query = field.value.trim();
    const found = query ? matching(entries, caseless(query)) : [];
    found.sort((a, b) => (b.name === query) - (a.name === query));
    list.replaceChildren(...found.slice(0, MOST_MATCHES).map(row));
    if (found.length > MOST_MATCHES) list.append(note(`and ${found.length - MOST_MATCHES} more`));
    if (!found.length) list.append(note("Nothing has such a name."));
    list.hidden = !query;
  };
  byId("finder").onkeydown = (event) => {
    const stops = [field, ...list.querySelectorAll("button")];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) {
      event.preventDefault();
      stops[stops.indexOf(event.target) + move]?.focus();
    }
    if (event.key === "Enter" && event.target === field && !list.hidden) stops[1]?.click();
    if (event.key === "Escape") list.hidden = true;
  };
  addEventListener("click", (event) => {
    if (!event.target.closest("#finder")) list.hidden = true;
  });
}
