// Signing in to a team's server with a token, and out again; and the link that lets a page of `metrana ui` edit.

import { EDIT_KEY_ITEM, KEY_ITEM, post } from "./api.js";
import { h } from "./dom.js";
import { current, reword } from "./state.js";
import { lookAgain } from "./store.js";

/** The key leaves the address at once, so that a copied link lacks it. One that has lapsed changes nothing. */
export async function redeemEditLink(key) {
  reword({ edit: null });
  const answer = await post("edit-key", { key }).catch(() => null);
  if (!answer) return;
  localStorage.setItem(EDIT_KEY_ITEM, (await answer.json()).key);
  await lookAgain(current());
}

/** `refusal` is the error that the server answered with. */
export function signInForm(refusal) {
  const input = h("input", { type: "password", id: "token", required: true, placeholder: "mtr_…" });
  // A token's only characters. A header could not even hold some others.
  Object.assign(input, { pattern: "\\s*\\w+\\s*", autocomplete: "current-password" });
  const fault = h("p.fault", { role: "alert" }, localStorage.getItem(KEY_ITEM) && refusal.message);
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      const answer = await post("sign-in", {}, { Authorization: `Bearer ${input.value.trim()}` });
      localStorage.setItem(KEY_ITEM, (await answer.json()).key);
      location.reload();
    } catch (error) {
      fault.textContent = error.message;
    }
  };
  return h(
    "form.panel.sign-in",
    { onsubmit },
    h("span.brand", {}, h("img", { src: "portal/icon.svg", alt: "" }), "metrana"),
    h("label", { htmlFor: "token" }, "Your token"),
    input,
    fault,
    !isSecureContext &&
      h("p.fault", {}, "This connection is not encrypted: others on the network could read the token."),
    h("button.accented", {}, "Sign in"),
    h("p", {}, "Whoever runs this server makes one with ", h("code", {}, "metrana tokens create"), "."),
  );
}

export async function signOut() {
  // Without this half the cookie is of no use, so it signs out even if the server is away.
  localStorage.removeItem(KEY_ITEM);
  sessionStorage.clear();
  await post("sign-out", {}).catch(() => {});
  location.replace(location.pathname);
}
