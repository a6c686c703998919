// Finds nodes, tensors, ports and kernels by any part of their name.

const MOST_MATCHES = 50;

/** A node with no code of its own is shown with the nearest step after it, or else before it. */
function nearestStep({ readers, writers, steps }, node) {
  for (const [side, links] of [
    ["outputs", readers],
    ["inputs", writers],
  ]) {
    const reached = new Set([node]);
    for (const each of reached) {
      if (each.steps.length) return each.steps.find((s) => s.kind === "kernel") ?? each.steps[0];
      for (const name of each[side]) links.get(name)?.forEach((next) => reached.add(next));
    }
  }
  return steps.at(-1);
}

function searchEntries({ steps, nodes, byKernel, readers, writers }) {
  const ports = steps.filter((step) => step.kind === "input" || step.kind === "output");
  const tensors = new Map([...readers, ...writers]);
  return [
    ...ports.map((step) => ({ kind: step.kind, name: step.name, step })),
    ...nodes.map((node) => ({ kind: node.operator, name: node.name, node })),
    ...[...tensors].map(([name, [node]]) => ({ kind: "tensor", name, node })),
    ...[...byKernel].map(([name, [step]]) => ({ kind: "kernel", name, step })),
  ].map((entry) => ({ ...entry, text: `${entry.kind} ${entry.name}`.toLowerCase() }));
}

function startSearch(report, choose) {
  const [field, list, entries] = [byId("search"), byId("matches"), searchEntries(report)];
  const hasCode = ({ step, node }) => Boolean(step ?? node.steps.length);

  function row(entry) {
    const { kind, name, step, node } = entry;
    const remark = html("small", {}, hasCode(entry) ? "" : "no code of its own");
    const button = html(
      "button",
      { class: "row" },
      html("b", {}, kind),
      html("span", {}, name),
      remark,
    );
    button.onclick = () => {
      list.hidden = true;
      choose(step ?? nearestStep(report, node), node);
    };
    return button;
  }

  field.oninput = field.onfocus = () => {
    const query = field.value.trim().toLowerCase();
    const words = query.split(/\s+/);
    const rank = (entry) => 2 * (entry.name.toLowerCase() === query) + hasCode(entry);
    const found = entries.filter(({ text }) => words.every((word) => text.includes(word)));
    found.sort((a, b) => rank(b) - rank(a));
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
