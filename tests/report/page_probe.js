// Appended to a report by the test: uses the page as a reader would, and leaves what it saw in #probe.
(async () => {
  const frame = () => new Promise((done) => setTimeout(done, 100));
  const chartOf = (title) => Chart.getChart(document.querySelector(`canvas[aria-label="${title}"]`));
  const send = (chart, Kind, type, x, y) => {
    const box = chart.canvas.getBoundingClientRect();
    chart.canvas.dispatchEvent(new Kind(type, { clientX: box.left + x, clientY: box.top + y, pointerId: 1 }));
  };
  const range = () => [chartOf("Rewards").scales.x.min, chartOf("Rewards").scales.x.max];
  const background = () => getComputedStyle(document.body).backgroundColor;
  await frame();

  const loss = chartOf("Loss");
  const at = (step) => loss.scales.x.getPixelForValue(step);
  const seen = {
    charts: [...document.querySelectorAll("canvas")].map((canvas) => canvas.getAttribute("aria-label")),
    curves: loss.data.datasets.map((curve) => curve.label),
    text: document.querySelector("main").textContent,
    foreign: document.querySelectorAll("main img, main script, main b").length,
    requests: performance.getEntriesByType("resource").length,
  };
  // The library waits for an animation frame to handle a real event, and a page that is only dumped gets none.
  loss._eventHandler({ type: "mousemove", native: { type: "mousemove" }, x: at(2), y: loss.chartArea.top + 20 });
  seen.tooltip = loss.tooltip.title;
  send(loss, PointerEvent, "pointerdown", at(1.5), 100);
  send(loss, PointerEvent, "pointerup", at(2.5), 100);
  seen.zoomed = range();
  document.getElementById("reset").click();
  seen.whole = range();
  const before = background();
  document.getElementById("theme").click();
  seen.themes = new Set([before, background()]).size;
  document.body.append(Object.assign(document.createElement("pre"), { id: "probe" }));
  document.getElementById("probe").textContent = JSON.stringify(seen).replace(/[<>&]/g, (c) => `\\u00${c.charCodeAt().toString(16)}`);
})();
