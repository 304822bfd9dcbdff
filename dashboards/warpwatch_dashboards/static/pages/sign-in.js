// Trades a token for a session. The address stays, so a shared link opens once its reader has signed in.

import { demoBanner, logo } from "../components/shell.js";
import { field, note } from "../components/widgets.js";
import { post } from "../core/api.js";
import { queryString } from "../core/route.js";
import { fill, h } from "../core/dom.js";
import { session } from "../core/session.js";

export function signIn(enter, message) {
  document.title = `Sign in · warpwatch${session.demo ? " demo" : ""}`;
  const problem = h(".problem", { role: "alert" }, message);
  const token = h("input", { type: "password", required: true, autofocus: !session.sso_url, autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    post("/session", { token: token.value }).then(enter, (error) => fill(problem, error.message));
  };
  const singleSignOn = session.sso_url && h("button.primary",
    { type: "button", autofocus: true, onclick: () => location.assign(session.sso_url + queryString({ page: location.hash })) }, "Use single sign-on");
  return [demoBanner(), h("main.sign-in", h("form.card.stack", { onsubmit },
    h("h1.logo", logo()), singleSignOn, field("Token", token), problem, h(singleSignOn ? "button" : "button.primary", "Sign in"),
    note("Ask an admin for a token, or open the link that ", h("code", "warpwatch up"), " printed. The first admin makes a token on the collector's machine with ",
      h("code", "warpwatch token --data DIR --role admin"), ", where DIR is the collector's data folder.")))];
}
