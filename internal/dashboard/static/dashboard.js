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

const isAlike = (a, b) => a.nodeName === b?.nodeName && a.nodeType === Node.ELEMENT_NODE;

// Makes a node like a fresh one. What has not changed stays, with its selection, focus and scroll position.
function update(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (!isAlike(node, fresh)) return node.replaceWith(fresh);
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || node.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) node.setAttribute(name, fresh.getAttribute(name));
    else node.removeAttribute(name);
  }
  const [old, wanted] = [[...node.childNodes], [...fresh.childNodes]];
  old.forEach((child, i) => (wanted[i] ? update(child, wanted[i]) : child.remove()));
  node.append(...wanted.slice(old.length));
}

function wouldLoseSelection(node, fresh) {
  const selection = getSelection();
  if (selection.isCollapsed || !selection.containsNode(node, true) || node.isEqualNode(fresh ?? null)) return false;
  return !isAlike(node, fresh) || [...node.childNodes].some((child, i) => wouldLoseSelection(child, fresh.childNodes[i]));
}

// A part waits while its selected text would change, unless it tells of health. It reports whether any waits.
function updateLiveParts(fresh) {
  const focused = document.activeElement;
  const link = focused.getAttribute("href");
  const id = focused.id;
  for (const part of document.querySelectorAll("[data-live]:not([data-live] *)")) {
    const next = fresh.getElementById(part.id);
    if (!next) continue;
    if (part.dataset.live !== "always" && wouldLoseSelection(part, next)) part.classList.add("waits");
    else update(part, next);
  }
  document.title = fresh.title;
  // The focus follows its link if the rows move, so that Enter never opens another.
  if (document.activeElement.id !== id || document.activeElement.getAttribute("href") !== link) {
    const same = document.getElementById(id) ?? [...document.links].find((a) => a.getAttribute("href") === link);
    (same ?? document.getElementById("main")).focus({ preventScroll: true });
  }
  readCharts(cursor);
  return document.querySelector(".waits") !== null;
}

// Says why the page is not all current, or takes that back. A red reason means that none of it is.
function tell(tone, title, advice, linkText) {
  root.classList.toggle("stale", tone === "bad");
  if (tone === "bad") document.title = "Out of date · Outbox Relay";
  const element = (name, properties) => Object.assign(document.createElement(name), properties);
  const box = element("div", { id: "refreshing", role: "alert" });
  if (tone) {
    const notice = box.appendChild(element("p", { className: `notice ${tone}` }));
    notice.append(element("strong", { textContent: title }), ` ${advice} `);
    if (linkText) notice.append(element("a", { href: location.href.split("#")[0], textContent: linkText }));
  }
  update(document.getElementById("refreshing"), box);
}

let current = new Date();
const oldSince = () => `What you see is from ${current.toISOString().slice(11, 19)} UTC.`;
const tellSilence = () => tell("bad", "The relay does not answer.", `${oldSince()} This page keeps trying.`);

// Takes in a fresh copy of the page, and reports whether to ask for another.
function show(response, fresh) {
  const [was, is] = [document.body.dataset, fresh.body.dataset];
  const signedOut = "signedIn" in was && !("signedIn" in is);
  if (!is.page) {
    tellSilence(); // a proxy answered
  } else if (is.page === "signin") {
    tell("bad", "Your sign-in has ended, so this page does not refresh.", oldSince(), "Sign in again");
  } else if (is.page === "problem" && was.page !== "problem" && response.status === 503) {
    tell("bad", `${fresh.querySelector("h1").textContent}.`, `${oldSince()} This page keeps trying.`);
  } else if (is.page !== was.page || !response.ok && !fresh.querySelector("[data-refresh]")) {
    location.reload(); // what it was about has gone, or come back
    return false;
  } else {
    current = new Date();
    if (updateLiveParts(fresh)) tell("warn", "The outlined part does not refresh while its text is selected.", "Click elsewhere to let it.");
    else if (signedOut) tell("warn", "Your sign-in has ended, so this page shows totals only.", "", "Reload");
    else tell();
    return fresh.querySelector("[data-refresh]") !== null;
  }
  return true;
}

const interval = 2000;
let resting = false;

async function refresh() {
  resting = document.hidden;
  if (resting) return;
  const start = performance.now();
  const slow = setTimeout(tellSilence, 5000);
  let rest = interval;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(15_000) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    // Viewers share the reading of an overview, but each pays for a list, so a slow one rests longer.
    if (response.ok && fresh.getElementById("page")) rest = Math.max(rest, 10 * (performance.now() - start));
    if (!show(response, fresh)) return;
  } catch {
    tellSilence();
  } finally {
    clearTimeout(slow);
  }
  setTimeout(refresh, Math.min(rest, 15_000));
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", switchTheme);
  if (document.querySelector("[data-refresh]")) setTimeout(refresh, interval);
});

addEventListener("visibilitychange", () => resting && refresh());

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
