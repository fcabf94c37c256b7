// Line charts and maps over the steps. All share one zoom.

const COLORS = ["#3b82f6", "#f97316", "#10b981", "#d946ef", "#ef4444", "#06b6d4", "#ca8a04", "#8b5cf6"];
const color = (index) => COLORS[index % COLORS.length];
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const figure = (value) => (value === null ? "none" : String(Number(value.toPrecision(4))));
const zoom = { charts: new Set(), whole: [0, 1], range: null };

/** Strings become text nodes, never markup. */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function zoomTo(range) {
  zoom.range = range;
  document.getElementById("reset").disabled = !range;
  for (const chart of zoom.charts) {
    [chart.options.scales.x.min, chart.options.scales.x.max] = range ?? zoom.whole;
    chart.update();
  }
}

function zoomOnDrag(chart) {
  const canvas = chart.canvas;
  const band = element("div", "band");
  let start = null;
  canvas.onpointerdown = (event) => {
    start = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (start === null) return;
    band.style.left = `${Math.min(start, event.offsetX)}px`;
    band.style.width = `${Math.abs(event.offsetX - start)}px`;
    canvas.after(band);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    band.remove();
    if (start !== null && event.type === "pointerup" && Math.abs(event.offsetX - start) > 5) {
      const ends = [start, event.offsetX].map((x) => chart.scales.x.getValueForPixel(x));
      const first = Math.max(zoom.whole[0], Math.floor(Math.min(...ends)));
      const last = Math.min(zoom.whole[1], Math.ceil(Math.max(...ends)));
      if (first < last) zoomTo([first, last]);
    }
    start = null;
  };
  canvas.ondblclick = () => zoomTo(null);
}

/** Fills `plot`, which must be in the document, in place of the chart that it has. */
function drawChart(plot, label, datasets, yAxis, options, plugins = []) {
  zoom.charts.delete(plot.chart);
  plot.chart?.destroy();
  const canvas = element("canvas");
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", label);
  plot.replaceChildren(canvas);
  const [min, max] = zoom.range ?? zoom.whole;
  const grid = { color: themed("--rule") };
  Chart.defaults.color = themed("--faint");
  const x = { type: "linear", min, max, grid, ticks: { precision: 0, maxRotation: 0, maxTicksLimit: 8 } };
  plot.chart = new Chart(canvas, {
    type: "line",
    data: { datasets },
    options: { animation: false, maintainAspectRatio: false, scales: { x, y: { grid, ...yAxis } }, ...options },
    plugins,
  });
  zoom.charts.add(plot.chart);
  zoomOnDrag(plot.chart);
}

/** Each curve has a `label`, a `color`, `steps` and `values`, and may be `dashed`, `faint` or `dotted`. */
function drawLines(plot, label, curves, yAxis = {}) {
  const datasets = curves.map((curve) => ({
    label: curve.label,
    data: curve.steps.map((x, i) => ({ x, y: curve.values[i] })),
    borderColor: curve.color + (curve.faint ? "55" : ""),
    backgroundColor: curve.color + (curve.faint ? "55" : ""),
    borderDash: curve.dashed ? [5, 3] : [],
    borderWidth: curve.faint ? 1 : 1.6,
    pointRadius: (curve.dotted && curve.steps.length < 100) || curve.steps.length === 1 ? 2.5 : 0,
  }));
  const callbacks = {
    title: ([item]) => `step ${item.parsed.x}`,
    label: (item) => `${item.dataset.label}: ${figure(item.parsed.y)}`,
  };
  const labels = { boxWidth: 16, boxHeight: 0, filter: (item) => !curves[item.datasetIndex].dashed };
  const legend = { display: curves.length > 1 && curves.length <= 12, labels };
  drawChart(plot, label, datasets, { ticks: { callback: figure, maxTicksLimit: 7 }, ...yAxis }, {
    interaction: { mode: "nearest", axis: "x", intersect: false },
    plugins: { legend, tooltip: { callbacks } },
  });
}

/** `map.cells` is [span][row]. `caption` tells the scale, or the cell under the pointer. */
function drawMap(plot, caption, label, map, unit) {
  const highest = map.cells.map((column) => Math.max(...column)).sort((a, b) => a - b);
  // One slow step, such as the first, would otherwise leave all the others blank. One slow rank should.
  const top = highest[Math.floor(0.95 * (highest.length - 1))] || highest.at(-1) || 1;
  const [cold, hot] = ["--cold", "--hot"].map((name) => themed(name).split(" ").map(Number));
  const shade = (value) => `rgb(${cold.map((from, i) => from + (hot[i] - from) * Math.min(1, value / top))})`;
  const start = (span) => map.steps[span - 1] ?? Math.max(0, 2 * map.steps[0] - (map.steps[1] ?? map.steps[0] + 1));
  const scale = `The strongest colour is ${figure(top)}${unit} or more.`;
  caption.textContent = scale;

  const cells = {
    id: "cells",
    beforeDatasetsDraw({ ctx, chartArea, scales: { x, y } }) {
      Chart.helpers.clipArea(ctx, chartArea);
      map.cells.forEach((column, span) => {
        const [left, right] = [start(span), map.steps[span]].map((step) => Math.round(x.getPixelForValue(step)));
        column.forEach((value, row) => {
          if (value === null) return;
          const [upper, lower] = [row - 0.5, row + 0.5].map((edge) => Math.round(y.getPixelForValue(edge)));
          ctx.fillStyle = shade(value);
          ctx.fillRect(left, upper, Math.max(1, right - left), Math.max(1, lower - upper));
        });
      });
      Chart.helpers.unclipArea(ctx);
    },
    afterEvent({ scales: { x, y } }, { event }) {
      const span = map.steps.findIndex((step) => step >= x.getValueForPixel(event.x));
      const row = Math.round(y.getValueForPixel(event.y));
      const value = event.type === "mouseout" ? undefined : map.cells[span]?.[row];
      caption.textContent =
        value === undefined ? scale : `${map.rows[row]}, step ${map.steps[span]}: ${figure(value)}${unit}`;
    },
  };
  const every = Math.ceil(map.rows.length / 8);
  const yAxis = {
    type: "linear",
    min: -0.5,
    max: map.rows.length - 0.5,
    reverse: true,
    afterBuildTicks: (axis) => (axis.ticks = map.rows.flatMap((_, value) => (value % every ? [] : [{ value }]))),
    ticks: { callback: (row) => map.rows[row] },
  };
  // In a row of under two pixels, a slow rank could vanish.
  plot.style.height = `${Math.max(220, 2 * map.rows.length + 40)}px`;
  drawChart(plot, label, [], yAxis, { plugins: { legend: { display: false } } }, [cells]);
}
