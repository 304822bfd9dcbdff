// Starts the first calls while the other modules still load. index.html runs it early, so it imports little.

import { apiUrl, call, post } from "./api.js";
import { timeRange } from "./route.js";

/** @type {Map<string, Promise<unknown>>} */
const prefetched = new Map();
addEventListener("hashchange", () => prefetched.clear());

/**
 * A live range's start moves on with the clock, so it is no part of the key.
 * @type {(route: string, params?: object) => string}
 */
const keyOf = (route, params) => apiUrl(route, { ...params, since: null });

/** @type {(route: string, params?: object) => void} */
function prefetch(route, params) {
  const answer = call("GET", route, /** @type {object} */ ({ params }));
  answer.catch(() => {}); // The part that takes the answer shows the failure.
  prefetched.set(keyOf(route, params), answer);
}

/**
 * The answer to this call, if it was asked for on arrival. Each answer is given out once.
 * @type {(route: string, params?: object) => Promise<unknown> | undefined}
 */
export function takePrefetched(route, params) {
  const answer = prefetched.get(keyOf(route, params));
  prefetched.delete(keyOf(route, params));
  return answer;
}

/** Signs in with the token in the address, or else finds the browser's session. */
export function openSession() {
  const token = location.hash.match(/^#token=(.*)/)?.[1];
  if (token === undefined) return call("GET", "/session");
  history.replaceState(null, "", "#/"); // before anything else, so that it stays out of shared links
  return post("/session", { token });
}

export const firstSession = openSession();

firstSession.then(
  ({ caller }) => {
    if (!caller) return;
    // The fleet's heat map is the slowest call of the page on which most visits start.
    if (["", "#/"].includes(location.hash)) {
      prefetch("/views/heat-map", { since: new Date(timeRange().start).toISOString() });
    }
    prefetch("/incident-kinds");
  },
  () => {}, // app.js shows the failure.
);
