// Asks for the token, and then calls Status with it for as long as the tab is in view.

import { update } from "./dom.js";
import { count, plural, span } from "./format.js";
import { History } from "./history.js";
import { pill, View } from "./view.js";

const interval = 2_000;
const timeout = 10_000;

const $ = (id) => document.getElementById(id);
const history = new History();
const view = new View(history);

let latest; // the last answer: its status, the relay's clock, and ours
let watching; // aborts the calls made with the present token

class Refused extends Error {}

async function fetchStatus(token, signal) {
  const response = await fetch("fedrelay.v1.AdminService/Status", {
    method: "POST",
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: "{}",
    signal: AbortSignal.any([signal, AbortSignal.timeout(timeout)]),
  });
  if (!response.ok) {
    const { message = `HTTP status ${response.status}` } = await response.json().catch(() => ({}));
    throw response.status === 401 || response.status === 403 ? new Refused(message) : new Error(message);
  }
  const status = await response.json();
  return { status, now: Date.parse(response.headers.get("Date")) || Date.now(), at: Date.now() };
}

async function watch(token) {
  watching?.abort();
  const { signal } = (watching = new AbortController());
  while (!signal.aborted) {
    try {
      latest = await fetchStatus(token, signal);
      remember(token);
      history.add(latest.status.peers ?? [], latest.at);
      showStatus();
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refused) return ask(`The relay refused that token. ${error.message}`);
      showSilence(error);
    }
    await new Promise((resolve) => setTimeout(resolve, interval));
    if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

// remember keeps the token for this tab, where the browser allows that.
function remember(token) {
  try {
    if (token) sessionStorage.setItem("token", token);
    else sessionStorage.removeItem("token");
  } catch {
    // The page then asks again after a reload.
  }
}

function recall() {
  try {
    return sessionStorage.getItem("token");
  } catch {
    return null;
  }
}

function announce(verdict, tone, notice) {
  const domain = latest?.status.domain ?? "fedrelay";
  document.title = [verdict, domain].filter(Boolean).join(" · ");
  update($("domain"), domain);
  update($("verdict"), verdict && pill(verdict, tone));
  update($("notice"), notice);
  $("notice").hidden = !notice;
}

function showStatus() {
  const problems = latest.status.problems ?? [];
  const grave = problems.filter((p) => p.needsPerson).length;
  if (grave) announce(`${count(grave)} ${grave === 1 ? "problem needs" : "problems need"} a person`, "bad");
  else if (problems.length) announce(plural(problems.length, "problem"), "warn");
  else announce("No problems", "good");
  $("token").value = "";
  $("login").hidden = true;
  $("status").hidden = $("controls").hidden = false;
  $("status").classList.remove("stale");
  draw();
}

function draw() {
  view.show(latest.status, latest.now, $("filter").value);
}

// showSilence leaves the last answer in view, and makes plain that it is old.
function showSilence(error) {
  const cause = { TimeoutError: `no answer in ${span(timeout)}`, TypeError: "no connection" }[error.name] ?? error.message;
  const age = latest ? ` What is shown is ${span(Date.now() - latest.at)} old.` : "";
  announce("Unreachable", "bad", `The relay cannot be reached (${cause}).${age} Trying again.`);
  $("status").classList.add("stale");
}

function ask(notice) {
  watching?.abort();
  remember(null);
  latest = undefined;
  history.samples = [];
  for (const part of $("status").children) part.replaceChildren();
  announce("", "", notice);
  $("status").hidden = $("controls").hidden = true;
  $("login").hidden = false;
  $("token").value = $("filter").value = "";
  $("token").focus();
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = $("token").value.trim();
  if (/^[!-~]+$/.test(token)) watch(token);
  else ask("That is not a token, which is one word of printable ASCII.");
});
$("forget").addEventListener("click", () => ask());
$("filter").addEventListener("input", draw);

const token = recall();
if (token) watch(token);
else ask();
