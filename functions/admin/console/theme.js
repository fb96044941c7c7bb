// Uses the system theme unless the operator has overridden it.

const STORAGE_KEY = "jobspine-theme";

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(STORAGE_KEY) ?? "";
}

export function toggleTheme() {
  if (localStorage.getItem(STORAGE_KEY)) localStorage.removeItem(STORAGE_KEY);
  else localStorage.setItem(STORAGE_KEY, matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark");
  applyTheme();
}
