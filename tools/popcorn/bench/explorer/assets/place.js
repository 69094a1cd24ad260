// Where the reader is in a view: the scroll, the focus and the open folds. Each entry of the history keeps its own.

function currentPlace() {
  const opened = [...document.querySelectorAll("details[open]")].map((details) => details.firstChild.id);
  return { top: scrollY, focused: document.activeElement.id, opened };
}

function returnTo({ top, focused, opened }) {
  for (const id of opened) byId(id)?.unfold();
  if (focused) (byId(focused) ?? byId("heading")).focus({ preventScroll: true });
  scrollTo(0, top);
}

function keepPlaces() {
  const keep = () => history.replaceState(currentPlace(), "");
  let waiting;
  // Browsers limit how often the history may be written.
  function keepSoon() {
    clearTimeout(waiting);
    waiting = setTimeout(keep, 150);
  }
  history.scrollRestoration = "manual";
  for (const event of ["click", "change", "beforeunload"]) addEventListener(event, keep, { capture: true });
  for (const event of ["scroll", "toggle", "focusin", "hashchange"]) addEventListener(event, keepSoon, { capture: true });
}
