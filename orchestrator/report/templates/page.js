"use strict";

function makeTableInteractive(table) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headers = [...table.tHead.rows[0].cells];
  const collator = new Intl.Collator("en", { numeric: true });

  function sortBy(header, index) {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const order = (a, b) => {
      // Empty cells go last, whichever way it sorts.
      if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
      const difference = (a.dataset.n ?? a.textContent) - (b.dataset.n ?? b.textContent);
      return sign * (isNaN(difference) ? collator.compare(a.textContent, b.textContent) : difference);
    };
    const sorted = document.createDocumentFragment();
    for (const row of [...rows].sort((a, b) => order(a.cells[index], b.cells[index]))) sorted.append(row);
    body.append(sorted);
  }

  headers.forEach((header, index) => {
    header.tabIndex = 0;
    header.onclick = () => sortBy(header, index);
    header.onkeydown = (event) => event.key === "Enter" && sortBy(header, index);
  });

  // A word may be part of a cell, or a whole KEY=VALUE.
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent.toLowerCase()));
  const titles = headers.map((header) => header.textContent.toLowerCase());
  const matches = (cells, word) =>
    cells.some((text, index) => text.includes(word) || `${titles[index]}=${text}` === word);
  document.getElementById("filter").oninput = (event) => {
    const words = event.target.value.toLowerCase().split(/\s+/);
    rows.forEach((row, index) => (row.hidden = !words.every((word) => matches(texts[index], word))));
  };
}

function fitTable(table) {
  const box = table.parentElement;
  const overflows = () => box.scrollWidth > box.clientWidth;
  table.classList.remove("named", "cards");
  table.classList.toggle("named", overflows());
  if (!overflows()) return;
  const titles = [...table.tHead.rows[0].cells].map((header) => header.textContent);
  for (const cell of table.querySelectorAll("td:not(:first-child, .name)")) cell.dataset.title = titles[cell.cellIndex];
  table.classList.add("cards");
}

async function drawCharts(packed) {
  const bytes = Uint8Array.from(atob(packed.textContent), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(stream).text();
  document.head.append(script);

  const axis = { automargin: true, gridcolor: "#8a919c33", zerolinecolor: "#8a919c66" };
  const look = {
    font: { family: "system-ui, sans-serif", color: getComputedStyle(document.body).color },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    margin: { l: 10, r: 14, t: 16, b: 10 },
    colorway: ["#5b84c4", "#e08e3c", "#12855f", "#c2528b", "#8466c9", "#b5a22a", "#3fb0bf", "#c9524a"],
    legend: { orientation: "h", yanchor: "bottom", y: 1.02, font: { size: 12 }, traceorder: "normal" },
    xaxis: axis,
    yaxis: { ...axis, ticksuffix: " " },
  };
  for (const chart of document.querySelectorAll(".chart")) {
    const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
    await Plotly.newPlot(chart, data, { ...layout, template: { layout: look } }, { responsive: true, displayModeBar: false });
  }
}

const table = document.getElementById("trials");
const packed = document.getElementById("plotly");
if (table) makeTableInteractive(table);
const fitTables = () => document.querySelectorAll("table").forEach(fitTable);
fitTables();
addEventListener("resize", fitTables);
Promise.resolve(packed && drawCharts(packed)).then(() => (document.body.dataset.ready = "yes"));
