// The entry point: it shows either the sign-in form or the console.

import { resumeSession, sessionEvents, signOut } from "./api.js";
import { showToast, toastContainer } from "./dialog.js";
import { setChildren } from "./dom.js";
import { getErrorMessage } from "./format.js";
import { getLocation } from "./navigation.js";
import { abortCurrentPage, showPage } from "./router.js";
import { createShell } from "./shell.js";
import { signInPage, signInWithKey } from "./sign-in.js";
import { applyTheme } from "./theme.js";

const shell = createShell(() => signOut().then(() => showSignIn(), (error) => showToast(getErrorMessage(error))));

/** @param {string} [reason] */
function showSignIn(reason) {
  abortCurrentPage();
  setChildren(shell.main);
  setChildren(document.body, signInPage(reason, showConsole));
  document.title = "Sign in · Jobspine";
  document.querySelector("input")?.focus();
}

function showConsole() {
  if (!shell.root.isConnected) setChildren(document.body, shell.root, toastContainer);
  shell.markCurrentLink(getLocation().path);
  showPage(shell.main);
}

async function handleNavigation() {
  const key = /^#key=(.*)$/.exec(location.hash)?.[1];
  // Remove the key from the URL before any request, so that it is not in the address bar or the tab's history.
  if (key !== undefined) history.replaceState(null, "", location.pathname);
  try {
    if (key !== undefined) await signInWithKey(decodeURIComponent(key));
    else if (!shell.root.isConnected && !(await resumeSession())) return showSignIn();
    return showConsole();
  } catch (error) {
    return showSignIn(getErrorMessage(error));
  }
}

sessionEvents.addEventListener("expired", () => {
  if (shell.root.isConnected) showSignIn("You were signed out. Sign in again to continue.");
});
window.addEventListener("hashchange", handleNavigation);
window.addEventListener("popstate", () => document.querySelectorAll("dialog").forEach((it) => it.close()));
applyTheme();
handleNavigation();
