// The chosen step: its cost, and its ONNX nodes beside its code at each level.

const CHUNK_LINES = 120;
const TOKEN = new RegExp(
  [
    /(?<comment>\/\/.*|\s# .*)/,
    /(?<string>"(?:[^"\\\n]|\\.)*")/,
    /(?<value>%[\w.$]+)/,
    /(?<op>\b(?:graph|loop|scalar|kernel|func|scf)\.\w+|(?<=^\t)[a-z][\w.]*)/,
    /(?<type>\b(?:vector<\w+>|(?:bf|[fiu])\d+\b))/,
    /(?<number>(?<![\w.])-?\d[\w.]*)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gm",
);

function colour(chunk) {
  const text = chunk.textContent;
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(text.slice(end, match.index), html("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  chunk.replaceChildren(...parts, text.slice(end));
}

const colourer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    colourer.unobserve(target);
    colour(target);
  }
});

/** All the text is there for the browser to search, but only what comes into view is coloured. */
function showCode(id, text) {
  const lines = text.split("\n");
  const chunks = [];
  for (let start = 0; start < lines.length; start += CHUNK_LINES) {
    chunks.push(html("div", {}, `${lines.slice(start, start + CHUNK_LINES).join("\n")}\n`));
    colourer.observe(chunks.at(-1));
  }
  byId(id).replaceChildren(...(text ? chunks : [note("This step launches no kernel.")]));
  byId(id).scrollTo(0, 0);
}

function nodeCard(report, step, node, isFound) {
  const line = (title, value) => html("p", {}, html("small", {}, title), value);
  const named = (name, tag = "span", attributes = {}) =>
    html(tag, { class: "name", title: name, ...attributes }, html("bdi", {}, name));
  function tensor(name, neighbours) {
    const others = (neighbours.get(name) ?? []).flatMap((each) => each.steps);
    const other = others.find((each) => each !== step);
    return other ? named(name, "button", { "data-step": other.number }) : named(name);
  }
  return html(
    "div",
    { class: isFound ? "node found" : "node" },
    html("b", {}, node.operator),
    node.steps.length ? [] : html("i", {}, "No code of its own: a view, or folded or merged."),
    html("p", {}, named(node.name)),
    node.inputs.map((name) => line("in", tensor(name, report.writers))),
    node.outputs.map((name) => line("out", tensor(name, report.readers))),
    node.attributes.map(([name, value]) => line(name, value)),
  );
}

function costFacts({ profile, seconds: total }, { cost, kernels }) {
  if (!cost) return profile && kernels.length ? [["Time", "did not run"]] : [];
  const seconds = Math.max(cost.seconds, 1e-9); // the clock may not have moved
  const pairs = [
    [cost.runs > 1 ? `Time of ${cost.runs} runs` : "Time", duration(cost.seconds)],
    ["Share", percent(seconds / Math.max(total, seconds))],
    ["GFLOP/s", rounded(cost.operations / seconds / 1e9)],
    ["GB/s", rounded(cost.bytes / seconds / 1e9)],
  ];
  if (!profile.limits) return pairs;
  const compute = cost.operations / profile.limits.operations_per_second;
  const memory = cost.bytes / profile.limits.bytes_per_second;
  const limit = compute > memory ? "compute" : "memory";
  return [...pairs, [`Of ${limit} limit`, percent(Math.max(compute, memory) / seconds)]];
}

function subtitle(report, step) {
  const sharers = report.byKernel.get(step.kernels[0])?.length;
  return [
    `step ${step.number}`,
    step.kernels.join(", "),
    step.kernels.map((name) => report.functions[name].schedule.split("<")[0]).join(", "),
    sharers > 1 && `shared by ${sharers} launches`,
    step.nodes.length > 1 && `${step.nodes.length} nodes fused`,
    step.type,
  ]
    .filter(Boolean)
    .join(" · ");
}

function detailView(report) {
  for (const heading of byId("columns").querySelectorAll("h3")) {
    heading.onclick = () => heading.parentElement.classList.toggle("wide");
  }
  return (step, found) => {
    byId("summary").replaceChildren(
      html("div", {}, html("h2", {}, step.label), html("small", {}, subtitle(report, step))),
      html("dl", {}, facts(costFacts(report, step))),
    );
    const nodes = found && !step.nodes.includes(found) ? [found, ...step.nodes] : step.nodes;
    const cards = nodes.map((node) => nodeCard(report, step, node, node === found));
    byId("nodes").replaceChildren(...(cards.length ? cards : [note("It comes from no node.")]));
    byId("nodes").scrollTo(0, 0);
    byId("nodes").querySelector(".found")?.scrollIntoView({ block: "nearest" });

    const names = new Set(step.kernels);
    for (const name of names) report.functions[name].calls.forEach((callee) => names.add(callee));
    const functions = [...names].map((name) => report.functions[name]);
    colourer.disconnect();
    showCode("loop", step.loop);
    showCode("kernel", functions.map((each) => each.ir).join("\n"));
    showCode("code", functions.map((each) => each.code).join("\n"));
    byId("language").textContent = functions[0]?.language ?? "Assembly";
  };
}
