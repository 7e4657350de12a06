"use strict";

const MISSING = "–";
const SEARCHED = ["name", "type", "precision", "reason"];

function enableCopying(button) {
  const code = button.closest(".snippet").querySelector("code");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // Browsers withhold the clipboard from pages that come over plain HTTP.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected: press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), 2500);
  });
}

// The table is the page's only copy of the nodes, which keeps the file small.
function readNodes(table) {
  const keys = [...table.tHead.rows[0].cells].map((header) => header.dataset.key);
  return [...table.tBodies[0].rows].map((row) => {
    const node = { row };
    keys.forEach((key, column) => {
      const cell = row.cells[column];
      node[key] = cell.dataset.value ?? cell.textContent.trim();
    });
    node.searched = SEARCHED.map((key) => node[key]).join("\n").toLowerCase();
    node.name = row.querySelector("bdi").textContent;
    return node;
  });
}

function enableSorting(table, nodes) {
  const headers = [...table.tHead.rows[0].cells];
  const compareText = new Intl.Collator("en", { numeric: true }).compare;
  const toNumber = (text) => Number(text.replaceAll("−", "-").replace("inf", "Infinity"));
  const compareNumbers = (a, b) => toNumber(a) - toNumber(b);
  for (const header of headers) {
    const key = header.dataset.key;
    const compare = header.classList.contains("n") ? compareNumbers : compareText;
    header.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      // What was not measured goes last in both directions.
      const measured = nodes.filter((node) => node[key] !== MISSING);
      const missing = nodes.filter((node) => node[key] === MISSING);
      measured.sort((a, b) => sign * compare(a[key], b[key]));
      const body = table.tBodies[0];
      body.replaceChildren();
      for (const node of [...measured, ...missing]) body.append(node.row);
    });
  }
}

function enableSearching(input, count, nodes) {
  const total = count.textContent;
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const node of nodes) node.row.hidden = !words.every((word) => node.searched.includes(word));
    const shown = nodes.filter((node) => !node.row.hidden).length;
    count.textContent = words.length ? `${shown.toLocaleString("en")} of ${total}` : total;
  });
}

function enableReadout(cursor, readout, nodes) {
  const plot = cursor.ownerSVGElement;
  const hint = readout.textContent;
  const point = (event) => {
    const box = plot.getBoundingClientRect();
    const place = Math.floor(((event.clientX - box.left) / box.width) * nodes.length);
    const index = Math.max(0, Math.min(nodes.length - 1, place));
    const node = nodes[index];
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${(100 * (index + 0.5)) / nodes.length}%`);
    cursor.setAttribute("visibility", "visible");
    const parts = [`${node.place}. ${node.name}`, node.type, node.precision];
    if (node.sqnr !== MISSING) parts.push(`inherited ${node.sqnr} dB`);
    if (node.own !== MISSING) parts.push(`own ${node.own} dB`);
    readout.textContent = parts.join(" · ");
  };
  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerdown", point);
  plot.addEventListener("mouseleave", () => {
    cursor.setAttribute("visibility", "hidden");
    readout.textContent = hint;
  });
}

const byId = (id) => document.getElementById(id);
document.querySelectorAll(".copy").forEach(enableCopying);
if (byId("node-table")) {
  const nodes = readNodes(byId("node-table"));
  enableSorting(byId("node-table"), nodes);
  enableSearching(byId("node-filter"), byId("node-count"), nodes);
  if (byId("cursor")) enableReadout(byId("cursor"), byId("readout"), nodes);
}
