// Lists the text whose contrast is below WCAG AA in either theme, and the controls smaller than a size in pixels.
((least) => {
  const faults = new Set();
  const name = (e) => `<${e.localName} class="${e.className}"> ${e.textContent.trim().slice(0, 30)}`;
  const shown = (e) => e.checkVisibility() && e.getBoundingClientRect().width > 1;
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const lineage = (e) => (e ? [...lineage(e.parentElement), e] : []);

  // Paints the backgrounds from the page's down to the element's, and then a colour.
  function luminance(element, color) {
    const styles = lineage(element).map((e) => getComputedStyle(e));
    const paint = (fill, alpha) => {
      Object.assign(canvas, { fillStyle: fill, globalAlpha: alpha });
      canvas.fillRect(0, 0, 1, 1);
    };
    canvas.filter = styles.find((s) => s.filter !== "none")?.filter ?? "none";
    for (const style of styles) paint(style.backgroundColor, 1);
    if (color) paint(color, styles.reduce((alpha, s) => alpha * s.opacity, 1));
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => v / 255).map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }

  function contrast(what, element, color, needed) {
    const [a, b] = [luminance(element), luminance(element, color)];
    const ratio = Math.max(a / b, b / a);
    if (ratio < needed) faults.add(`${document.documentElement.dataset.theme}: ${what} of ${name(element)} has contrast ${ratio.toFixed(2)}`);
  }

  for (const theme of ["dark", "light"]) {
    document.documentElement.dataset.theme = theme;
    for (const e of [...document.body.querySelectorAll("*")].filter(shown)) {
      const style = getComputedStyle(e);
      if ([...e.childNodes].some((n) => n.nodeType === Node.TEXT_NODE && n.data.trim())) contrast("the text", e, style.color, 4.5);
      if (e.placeholder) contrast("the placeholder", e, getComputedStyle(e, "::placeholder").color, 4.5);
      if (e.matches("input")) contrast("the edge", e.parentElement, style.borderTopColor, 3);
      if (e.matches("path.line")) contrast("the line", e, style.stroke, 3);
    }
  }

  // WCAG exempts a link in a sentence.
  const inSentence = (e) => getComputedStyle(e).display === "inline" && e.closest("p, small, li")?.textContent.trim().length > e.textContent.trim().length;
  for (const e of [...document.querySelectorAll("a, button, input, select, summary")].filter(shown)) {
    const { width, height } = e.getBoundingClientRect();
    if (Math.min(width, height) < least && !inSentence(e)) faults.add(`${name(e)} is ${Math.round(width)} by ${Math.round(height)}`);
  }
  if (document.documentElement.scrollWidth > document.documentElement.clientWidth) faults.add("it scrolls sideways");
  return [...faults].join("\n");
})
