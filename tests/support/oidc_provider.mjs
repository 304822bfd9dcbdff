// npm's oidc-provider over TLS on loopback, with a page that signs in whichever account is typed.
// Its one argument is JSON from oidc_provider.py.

import { generateKeyPairSync, randomUUID, sign } from "node:crypto";
import { createServer } from "node:https";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const { issuer, tls, client, accounts } = JSON.parse(process.argv[2]);
const newKey = () => generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
const key = newKey();

const provider = new Provider(issuer, {
  clients: [
    client,
    { client_id: "public", redirect_uris: client.redirect_uris, token_endpoint_auth_method: "none" },
  ],
  expiresWithSession: () => false,
  jwks: { keys: [{ ...key.export({ format: "jwk" }), kid: randomUUID() }] },
  cookies: { keys: [randomUUID()] },
  pkce: { required: () => true },
  claims: { profile: ["name", "groups"], email: ["email"] },
  conformIdTokenClaims: false,
  features: { devInteractions: { enabled: false } },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: (use) => ({ ...accounts[sub].claims, ...accounts[sub][use], sub }),
  }),
});

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  if (context.method === "GET") {
    context.body =
      '<form method="post"><label>Account <input name="account"></label><button>Go</button></form>';
    return;
  }
  const accountId = new URLSearchParams(await text(context.req)).get("account");
  let result = { error: "access_denied", error_description: "<b>no such account</b>" };
  if (accountId in accounts) {
    const { params } = await provider.interactionDetails(context.req, context.res);
    const grant = new provider.Grant({ accountId, clientId: params.client_id });
    grant.addOIDCScope("openid profile email");
    result = { login: { accountId }, consent: { grantId: await grant.save() } };
  }
  context.status = 303;
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});

// An account's `fault` changes its ID token, as a provider with a wrong clock or set-up would.
provider.use(async (context, next) => {
  await next();
  if (!context.body?.id_token) return;
  const [header, claims] = context.body.id_token
    .split(".", 2)
    .map((part) => JSON.parse(Buffer.from(part, "base64url")));
  const { fault } = accounts[claims.sub];
  if (!fault) return;
  const signed = [
    { ...header, ...fault.header },
    { ...claims, ...fault.claims },
  ]
    .map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"))
    .join(".");
  const signature = sign("sha256", Buffer.from(signed), fault.other_key ? newKey() : key);
  context.body.id_token = `${signed}.${fault.header?.alg === "none" ? "" : signature.toString("base64url")}`;
});

// Some providers repeat a secret that they refuse.
provider.use(async (context, next) => {
  await next();
  if (context.body?.error !== "invalid_client") return;
  context.body.error_description = `not ${atob(context.get("authorization").split(" ")[1]).split(":")[1]}`;
});

createServer(tls, provider.callback()).listen(new URL(issuer).port, "127.0.0.1", () => console.log("ready"));
process.stdin.on("end", process.exit).resume(); // It never outlives the tests.
