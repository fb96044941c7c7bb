import { ApiError, signIn } from "./api.js";
import { h } from "./dom.js";
import { field, form, input, submitButton } from "./forms.js";
import { brand } from "./shell.js";
import { banner, code } from "./widgets.js";

/** @param {string} key */
export async function signInWithKey(key) {
  await signIn(key).catch((error) => {
    const isRejected = error instanceof ApiError && error.status === 401;
    throw isRejected ? new Error("That is not the admin key. A tenant's key does not open the console.") : error;
  });
}

/** @type {(reason: string | undefined, onSignedIn: () => void) => HTMLElement} */
export function signInPage(reason, onSignedIn) {
  const key = input("key", { type: "password", required: true, autocomplete: "current-password" });
  const hint = [
    code("jobspine dev"), " prints a link that signs you in. For a deployed stack, ",
    code("jobspine login"), " finds the key.",
  ];
  const reasonBanner = reason ? banner("warning", reason) : null;
  return h("main", { class: "sign-in" },
    brand(),
    h("div", { class: "card" },
      h("h1", {}, "Sign in to the console"),
      form([reasonBanner, field("Admin key", key, hint)], submitButton("Sign in"), async (values) => {
        reasonBanner?.remove();
        await signInWithKey(values.key ?? "");
        onSignedIn();
      })));
}
