/**
 * The page that `critic review` writes: a list of a batch's images beside the viewer, and the export of decisions.
 *
 * @typedef {import("./viewer.js").Decisions} Decisions
 * @typedef {object} Item
 * @property {string} name
 * @property {string} id
 * @property {Record<string, unknown>} job
 * @property {Decisions} decisions  Those that the report already includes.
 * @property {import("./viewer.js").Review} review
 * @typedef {{item: Item, element: HTMLElement, decisions: Decisions}} Row
 */

import { summarizeReport, Viewer } from "./viewer.js";

const DECISION_KEYS = /** @type {const} */ (["add_boxes", "reject_boxes", "accept_boxes", "corner_pins"]);
const STORAGE_PREFIX = "imagecritic:";

/** @param {string} id */
function getElement(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} tag @param {string} textContent */
function createTextElement(tag, textContent) {
  return Object.assign(document.createElement(tag), { textContent });
}

/** Return `decisions` with every key, in a fixed order. @param {Decisions} decisions */
function normalizeDecisions(decisions) {
  return Object.fromEntries(DECISION_KEYS.map((key) => [key, decisions[key] ?? []]));
}

/** @param {Row} row */
function isChanged({ item, decisions }) {
  return JSON.stringify(normalizeDecisions(decisions)) !== JSON.stringify(normalizeDecisions(item.decisions));
}

/** Return the result of `access`, or warn if storage is blocked or full. @template T @param {() => T} access */
function accessStorage(access) {
  try {
    return access();
  } catch {
    getElement("storage-warning").hidden = false;
    return undefined;
  }
}

/** @param {Item} item @returns {Row} */
function createRow(item) {
  const { report } = item.review;
  const element = Object.assign(document.createElement("li"), { role: "option", title: item.name });
  element.className = report.status;
  element.append(createTextElement("bdi", item.name), createTextElement("small", summarizeReport(report)));
  const stored = accessStorage(() => JSON.parse(localStorage.getItem(STORAGE_PREFIX + item.id) ?? "null"));
  const row = { item, element, decisions: stored ?? item.decisions };
  element.classList.toggle("changed", isChanged(row));
  element.addEventListener("click", () => selectRow(row));
  return row;
}

/** @param {Row | undefined} row */
function selectRow(row) {
  if (!row) return;
  selectedRow?.element.removeAttribute("aria-selected");
  selectedRow = row;
  row.element.ariaSelected = "true";
  row.element.scrollIntoView({ block: "nearest" });
  viewer.show(row.item.review, row.decisions);
}

/** @param {number} step */
function moveSelection(step) {
  const visibleRows = rows.filter(({ element }) => !element.hidden);
  selectRow(selectedRow && visibleRows[visibleRows.indexOf(selectedRow) + step]);
}

/** @param {Decisions} decisions */
function storeDecisions(decisions) {
  const row = selectedRow;
  if (!row) return;
  row.decisions = decisions;
  const key = STORAGE_PREFIX + row.item.id;
  accessStorage(() =>
    isChanged(row) ? localStorage.setItem(key, JSON.stringify(decisions)) : localStorage.removeItem(key),
  );
  row.element.classList.toggle("changed", isChanged(row));
  renderExportButton();
}

function renderExportButton() {
  const count = rows.filter(isChanged).length;
  getElement("export").textContent = `Export ${count} changed ${count === 1 ? "image" : "images"}`;
  getElement("export").toggleAttribute("disabled", !count);
}

function exportJobs() {
  const lines = rows.filter(isChanged).map(({ item, decisions }) => {
    // JSON.stringify omits an undefined value, which removes the job's earlier decision.
    const values = DECISION_KEYS.map((key) => [key, decisions[key]?.length ? decisions[key] : undefined]);
    return `${JSON.stringify({ ...item.job, ...Object.fromEntries(values) })}\n`;
  });
  if (!lines.length) return;
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: data.exportName }).click();
  getElement("instructions").hidden = false;
}

/** @param {string} label @param {Row[]} matchingRows */
function createFilter(label, matchingRows) {
  const button = createTextElement("button", `${label.replaceAll("_", " ")} (${matchingRows.length})`);
  button.addEventListener("click", () => {
    const visibleRows = new Set(matchingRows);
    for (const row of rows) row.element.hidden = !visibleRows.has(row);
    for (const other of getElement("filters").children) other.ariaPressed = String(other === button);
    if (!selectedRow || !visibleRows.has(selectedRow)) selectRow(matchingRows[0]);
  });
  return button;
}

/** @param {KeyboardEvent} event */
function handleKey(event) {
  /** @type {Record<string, () => void>} */
  const actions = { arrowup: () => moveSelection(-1), arrowdown: () => moveSelection(1), e: exportJobs };
  const action = actions[event.key.toLowerCase()];
  if (action && !(event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    action();
  } else {
    viewer.handleKey(event);
  }
}

/** @type {{title: string, exportName: string, command: string, items: Item[]}} */
const data = JSON.parse(getElement("data").textContent);
const viewer = new Viewer(getElement("viewer"), { onChange: storeDecisions });
const rows = data.items.map(createRow);
/** @type {Row | undefined} */
let selectedRow;

const rowsByStatus = Map.groupBy(rows, ({ item }) => item.review.report.status);
const allFilter = createFilter("all", rows);
getElement("title").textContent = data.title;
getElement("command").textContent = data.command;
getElement("filters").append(allFilter, ...[...rowsByStatus].map(([status, group]) => createFilter(status, group)));
for (const { element } of rows) getElement("images").append(element);
getElement("export").addEventListener("click", exportJobs);
document.addEventListener("keydown", handleKey);
renderExportButton();
allFilter.click();
