// Builds the views and links them. A choice shows in all, and is an entry in the browser's history.

const INPUTS_SHOWN = 6;

function headline({ nodes, steps, kernels, partitions, profile, seconds, target }) {
  const launches = steps.filter((step) => step.kernels.length);
  return [
    ["ONNX nodes", count(nodes.length)],
    ["Launches", count(launches.length)],
    ["Fused", count(launches.filter((step) => step.nodes.length > 1).length)],
    ["Kernels", count(kernels.size)],
    ["Partitions", count(partitions.length)],
    ["Target", [target, ...new Set(partitions.filter((name) => name !== "cpu"))].join(" + ")],
    ...(profile ? [["In kernels", duration(seconds)]] : []),
  ];
}

/** What the figures rest on: the inputs, and whether the model ran. */
function notices({ model, inputs, profile, problem }) {
  function notice(id, title, listed, ...rest) {
    const texts = listed.map(({ name, shape }) => `${name} [${shape.join(", ")}]`);
    const hidden = texts.slice(INPUTS_SHOWN);
    const more = html("summary", {}, `and ${hidden.length} more`);
    return html(
      "div",
      { id, class: id === "given" ? "" : "warning" },
      [html("b", {}, title), " ", texts.slice(0, INPUTS_SHOWN).join(", "), ...rest],
      hidden.length ? html("details", {}, more, hidden.join(", ")) : [],
    );
  }
  const [madeUp, given] = [true, false].map((is) => inputs.filter((x) => x.made_up === is));
  const advice = [
    `. The ${profile ? "times and sizes" : "sizes"} here are for these. To give your own, run `,
    html("code", {}, `onnxcc explore ${model} inputs.npz`),
    ", or set sizes with ",
    html("code", {}, "--shape"),
    ".",
  ];
  return [
    problem && notice("problem", "Nothing was timed:", [], problem),
    given.length && notice("given", "Inputs:", given),
    madeUp.length && notice("made-up", "Made-up inputs:", madeUp, ...advice),
  ].filter(Boolean);
}

/** The choice that an element's or an address's fields name, or null if they name no step. */
function choiceOf(report, fields) {
  const numbered = (items, text) => (/^\d+$/.test(text) ? items[Number(text)] : undefined);
  const [step, node] = [numbered(report.steps, fields.step), numbered(report.nodes, fields.node)];
  if (!step) return null;
  const kernel = step.kernels.includes(fields.kernel) ? report.kernels.get(fields.kernel) : null;
  return { step, node, tensor: fields.tensor, kernel };
}

/** An address ends as `#12` or `#12&node=30&tensor=y`. */
const addressOf = (choice) => `#${new URLSearchParams(fieldsOf(choice))}`.replace("step=", "");
const fieldsIn = (hash) => Object.fromEntries(new URLSearchParams(`step=${hash.slice(1)}`));

function openingChoice({ slowest: [kernel], steps }) {
  const first = steps.find((step) => step.kernels.length) ?? steps[0];
  return { step: kernel?.steps[0] ?? first, kernel };
}

async function main() {
  const report = await readReport();
  byId("facts").append(...facts(headline(report)));
  byId("notices").append(...notices(report));
  await new Promise((resolve) => setTimeout(resolve)); // lets the browser paint before the layout

  const chooseStep = (number) => choose(choiceOf(report, { step: number }));
  const drawMemory = memoryView(report, chooseStep);
  const drawCharts = () => [rooflineView(report), ...drawMemory()];
  const views = [detailView(report), graphView(report), slowestView(report)];
  let charts = drawCharts();
  let shown;

  const completed = (choice) => ({
    ...choice,
    kernel: choice.kernel ?? mainKernel(report, choice.step),
  });
  function show(choice) {
    if (!choice.step) return;
    shown = completed(choice);
    for (const view of [...views, ...charts]) view(shown);
  }
  function choose(choice) {
    if (!choice) return;
    const isNew = addressOf(completed(choice)) !== addressOf(shown);
    show(choice);
    if (isNew) history.pushState(null, "", addressOf(choice));
  }
  const showAddress = () =>
    show(choiceOf(report, fieldsIn(location.hash)) ?? openingChoice(report));

  startSearch(report, choose);
  addEventListener("click", (event) => {
    choose(choiceOf(report, event.target.closest("[data-step]")?.dataset ?? {}));
  });
  addEventListener("keydown", (event) => {
    if (event.target.closest("#finder") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "j") chooseStep(shown?.step.number + 1);
    if (event.key === "k") chooseStep(shown?.step.number - 1);
    if (event.key === "/") {
      event.preventDefault();
      byId("search").select();
    }
  });
  addEventListener("popstate", showAddress);
  showAddress();
  new ResizeObserver(() => {
    charts = drawCharts();
    if (shown) charts.forEach((view) => view(shown));
  }).observe(byId("roofline"));
  document.body.setAttribute("aria-busy", "false");
}

main().catch((error) => {
  byId("graph").replaceChildren(note(`The page failed: ${error}`));
  throw error;
});
