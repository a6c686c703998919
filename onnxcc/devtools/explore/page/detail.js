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

function nodeCard(report, node, choice) {
  const line = (title, value) => html("p", {}, html("small", {}, title), value);
  function tensor(title, name, target) {
    const text = breakable(name);
    const element = line(title, target ? link(target, text) : html("span", {}, text));
    element.classList.toggle("marked", node === choice.node && name === choice.tensor);
    return element;
  }
  return html(
    "div",
    { class: node === choice.node ? "node found" : "node" },
    html("b", {}, node.operator),
    node.steps.length ? [] : html("i", {}, "No code of its own: a view, or folded or merged."),
    html("p", {}, html("span", { class: "name" }, breakable(node.name))),
    node.inputs.map((name) => tensor("in", name, producerOf(report, name, node))),
    node.outputs.map((name) => tensor("out", name, readerOf(report, name, node))),
    node.arguments.map((name) => tensor("body", name, readerOf(report, name, node))),
    node.attributes.map(([name, value]) => line(name, value)),
  );
}

function costFacts(report, { step: { cost, kernels }, kernel }) {
  if (!cost) return report.profile && kernels.length ? [["This step", "did not run"]] : [];
  const seconds = Math.max(cost.seconds, 1e-9); // the clock may not have moved
  const own = cost.runs > 1 ? `This step, run ${count(cost.runs)} times` : "This step";
  const isWhole = kernel.steps.length === 1 && kernel.seconds === cost.seconds;
  const all = `Its kernel, in ${counted(kernel.steps.length, "step")}`;
  return [
    [own, timeAndShare(report, cost.seconds)],
    ...(isWhole ? [] : [[all, timeAndShare(report, kernel.seconds)]]),
    ["GFLOP/s", rounded(cost.operations / seconds / 1e9)],
    ["GB/s", rounded(cost.bytes / seconds / 1e9)],
  ];
}

/** How near a step comes to the machine's limits, or why it can pass them. */
function verdict({ operations_per_second, bytes_per_second }, { operations, bytes, seconds }) {
  const compute = operations / operations_per_second / seconds;
  const memory = bytes / bytes_per_second / seconds;
  const reaches = (part, limit) => `It reaches ${percent(part)} of the ${limit} limit.`;
  if (compute > 1) {
    return `It computes ${compute.toFixed(2)} times as fast as the float32 product that set the
      compute limit. Narrower types can, and the machine's speed varies.`;
  }
  if (memory > 1) {
    return `It moves data ${memory.toFixed(2)} times as fast as main memory does, so some comes
      from the caches. ${operations ? reaches(compute, "compute") : ""}`;
  }
  return compute > memory ? reaches(compute, "compute") : reaches(memory, "memory");
}

function subtitle(report, { step, kernel }) {
  const ran = step.costs.map((cost) => cost.kernel);
  const main = ran.length ? ran : step.kernels;
  const unused = step.kernels.filter((name) => !main.includes(name));
  const holder = report.steps[step.within?.step];
  const parts = [
    `step ${step.number}`,
    main.join(", "),
    kernel && report.functions[kernel.name].schedule.split("<")[0],
    step.nodes.length > 1 && `${step.nodes.length} nodes fused`,
    step.type,
    holder && link({ step: holder }, `in the ${step.within.part} of step ${holder.number}`),
    unused.length && `not needed at these sizes: ${unused.join(", ")}`,
  ];
  return joined(parts.filter(Boolean), " · ");
}

function detailView(report) {
  const columns = [...byId("columns").children];
  for (const column of columns) {
    // A wide window shows all the code and widens a column. A narrow one shows the open column.
    column.querySelector("h3").onclick = () => {
      column.classList.toggle("wide");
      if (column === columns[0]) return;
      for (const each of columns) each.classList.toggle("open", each === column);
    };
  }
  return (choice) => {
    const { step, node, kernel } = choice;
    const limits = step.cost?.seconds > 0 && report.profile.limits;
    byId("summary").replaceChildren(
      html("h2", {}, step.label),
      html("dl", {}, facts(costFacts(report, choice))),
      html("small", {}, subtitle(report, choice)),
      html("small", { id: "verdict" }, limits ? verdict(limits, step.cost) : ""),
    );
    const nodes = node && !step.nodes.includes(node) ? [node, ...step.nodes] : step.nodes;
    const cards = nodes.map((each) => nodeCard(report, each, choice));
    byId("nodes").replaceChildren(...(cards.length ? cards : [note("It comes from no node.")]));
    byId("nodes").append(...aliveDuring(report, step));
    byId("nodes").scrollTo(0, 0);
    byId("nodes").querySelector(".found")?.scrollIntoView({ block: "nearest" });

    const names = new Set([...(kernel ? [kernel.name] : []), ...step.kernels]);
    for (const name of names) report.functions[name].calls.forEach((callee) => names.add(callee));
    const functions = [...names].map((name) => report.functions[name]);
    colourer.disconnect();
    showCode("loop", step.loop);
    showCode("kernel", functions.map((each) => each.ir).join("\n"));
    showCode("code", functions.map((each) => each.code).join("\n"));
    byId("language").textContent = functions[0]?.language ?? "Assembly";
  };
}
