// Builds the views and links them: a click on anything with `data-step` chooses that step in all.

function headline({ nodes, steps, byKernel, partitions, profile, seconds, target }) {
  const count = (number) => number.toLocaleString("en");
  const launches = steps.filter((step) => step.kernels.length);
  const inputs = profile?.inputs.map(([name, shape]) => `${name} [${shape.join(", ")}]`);
  return [
    ["ONNX nodes", count(nodes.length)],
    ["Launches", count(launches.length)],
    ["Fused", count(launches.filter((step) => step.nodes.length > 1).length)],
    ["Kernels", count(byKernel.size)],
    ["Partitions", count(partitions.length)],
    ["Target", [target, ...new Set(partitions.filter((name) => name !== "cpu"))].join(" + ")],
    ...(profile
      ? [
          ["In kernels", duration(seconds)],
          ["Inputs", inputs.join(", ") || "none"],
        ]
      : []),
  ];
}

async function main() {
  const report = await readReport();
  const { steps } = report;
  byId("facts").append(...facts(headline(report)));
  await new Promise((resolve) => setTimeout(resolve)); // lets the browser paint before the layout

  const drawCharts = () => [rooflineView(report), memoryView(report)];
  const views = [graphView(report), slowestView(report), detailView(report)];
  let charts = drawCharts();
  let chosen;
  function choose(step, node) {
    if (!step) return;
    chosen = step;
    for (const show of [...views, ...charts]) show(step, node);
    history.replaceState(null, "", `#${step.number}`);
  }
  const linked = () =>
    /^#\d+$/.test(location.hash) ? steps[Number(location.hash.slice(1))] : null;

  startSearch(report, choose);
  addEventListener("click", (event) => {
    choose(steps[event.target.closest("[data-step]")?.dataset.step]);
  });
  addEventListener("keydown", (event) => {
    if (event.target.closest("#finder") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "j") choose(steps[chosen?.number + 1]);
    if (event.key === "k") choose(steps[chosen?.number - 1]);
    if (event.key === "/") {
      event.preventDefault();
      byId("search").select();
    }
  });
  addEventListener("hashchange", () => choose(linked()));
  new ResizeObserver(() => {
    charts = drawCharts();
    if (chosen) charts.forEach((show) => show(chosen));
  }).observe(byId("memory"));
  choose(linked() ?? report.timed[0] ?? steps.find((step) => step.kernels.length) ?? steps[0]);
  document.body.setAttribute("aria-busy", "false");
}

main().catch((error) => {
  byId("graph").replaceChildren(note(`The page failed: ${error}`));
  throw error;
});
