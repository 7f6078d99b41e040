// Auto-refresh. It replaces only <main>, so the search box keeps its text, and it lasts for the tab.
const EVERY_MS = 5000;
const button = document.querySelector("#refresh");
const isOn = () => sessionStorage.getItem("refresh") === "on";

function turn(on) {
  sessionStorage.setItem("refresh", on ? "on" : "off");
  button.setAttribute("aria-pressed", on);
}

function isInUse(main) {
  const isTyping = main.contains(document.activeElement) && document.activeElement.matches("input, select");
  return isTyping || !getSelection().isCollapsed;
}

async function refresh() {
  const reply = await fetch(location.origin + location.pathname + location.search);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
  const main = document.querySelector("main");
  if (!fresh) throw new Error(reply.statusText);
  if (isInUse(main)) return;
  const scrollers = (root) => [...root.querySelectorAll(".log, .scroll")];
  const places = scrollers(main).map((each) => [each.scrollLeft, each.scrollTop]);
  main.replaceWith(fresh);
  scrollers(fresh).forEach((each, index) => each.scrollTo(...(places[index] ?? [0, 0])));
}

async function tick() {
  if (isOn() && !document.hidden) {
    const notice = document.querySelector("#offline");
    await refresh().then(() => (notice.hidden = true), () => (notice.hidden = false));
  }
  setTimeout(tick, EVERY_MS);
}

button.hidden = false;
button.addEventListener("click", () => turn(!isOn()));
turn(isOn() || new URLSearchParams(location.search).has("live"));
setTimeout(tick, EVERY_MS);
