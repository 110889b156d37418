// The pages work without this script. It refreshes their live parts, reads
// values off the charts, and adds the shortcuts and the choice of theme.
"use strict";

const root = document.documentElement;
root.classList.add("scripted");
// This runs before the first paint, so that a chosen theme does not flash.
root.dataset.theme = localStorage.getItem("theme") ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  localStorage.setItem("theme", root.dataset.theme);
}

// The step that the charts are being read at, or null for the latest.
let cursor = null;
const lastStep = () => document.querySelector(".plot svg").viewBox.baseVal.width;

function readCharts(step) {
  if (step === null && cursor === null) return;
  const last = lastStep();
  cursor = step === null ? null : Math.max(0, Math.min(last, Math.round(step)));
  const at = cursor ?? last;
  for (const chart of document.querySelectorAll(".chart")) {
    chart.classList.toggle("reading", cursor !== null);
    chart.querySelector(".cursor").setAttribute("d", `M${at} 0V100`);
    const time = new Date(chart.dataset.end - (last - at) * chart.dataset.step);
    chart.querySelector(".moment").textContent = time.toISOString().slice(11, 19) + " UTC";
    for (const value of chart.querySelectorAll("[data-readouts]")) {
      value.textContent = JSON.parse(value.dataset.readouts)[at];
    }
  }
}

// Only parts that changed are replaced, and none while its text is selected.
function replaceLiveParts(fresh) {
  const focused = document.activeElement.id;
  const selection = getSelection();
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    const selected = !selection.isCollapsed && selection.containsNode(part, true);
    if (next && !selected && !part.isEqualNode(next)) part.replaceChildren(...next.childNodes);
  }
  document.title = fresh.title;
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  readCharts(cursor);
}

async function refresh() {
  if (!document.hidden) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(10_000) });
      if (response.status === 403) return location.reload(); // the sign-in has ended
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      const served = !fresh.getElementById("unserved");
      if (served && !response.ok) throw new Error(response.statusText);
      if (served !== !document.getElementById("unserved")) return location.reload(); // the outbox went or came back
      replaceLiveParts(fresh);
      root.classList.remove("stale");
      if (!fresh.querySelector("[data-refresh]")) return;
    } catch {
      root.classList.add("stale");
      document.title = "No answer · Outbox Relay";
    }
  }
  setTimeout(refresh, 2000);
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", switchTheme);
  if (document.querySelector("[data-refresh]")) setTimeout(refresh, 2000);
});

for (const type of ["pointermove", "pointerdown"]) {
  addEventListener(type, (event) => {
    const box = event.target.closest?.(".plot")?.getBoundingClientRect();
    readCharts(box ? ((event.clientX - box.left) / box.width) * lastStep() : null);
  });
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea")) return;
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (move && event.target.matches(".plot")) {
    readCharts((cursor ?? lastStep()) + move * (event.shiftKey ? 10 : 1));
  } else if (event.key === "/" && document.getElementById("search")) {
    document.getElementById("search").select();
    document.getElementById("search").focus();
  } else {
    if (event.key === "Escape" || event.key === "Tab") readCharts(null);
    return;
  }
  event.preventDefault();
});
