// Calls to the collector. Each failure becomes an Error that holds the collector's own sentence.

import { queryString } from "./route.js";

export const PAGE_HEADERS = { "X-Warpwatch-Page": "1" };
export const UNREACHABLE = "Cannot reach the collector. Check that it is running.";

export const apiUrl = (path, params) => `/api/v1${path}${queryString(params)}`;

/** A template tag that makes each value one segment: path`/hosts/${name}`. */
export const path = (parts, ...values) => String.raw({ raw: parts }, ...values.map(encodeURIComponent));

export async function call(method, route, { params, body, signal } = {}) {
  const headers = { ...PAGE_HEADERS, "Content-Type": "application/json" };
  const unreachable = () => {
    throw Object.assign(new Error(UNREACHABLE), { isOutage: true });
  };
  const response = await fetch(apiUrl(route, params), { method, headers, signal, body: JSON.stringify(body) }).catch(unreachable);
  const answer = await response.json().catch((error) => (error instanceof SyntaxError ? undefined : unreachable()));
  if (response.ok && answer !== undefined) return answer;
  if (response.status === 401 && route !== "/session") dispatchEvent(new CustomEvent("signedout", { detail: answer?.detail }));
  const { status } = response, message = typeof answer?.detail === "string" ? answer.detail : `The collector answered ${status}. Its log may say why.`;
  throw Object.assign(new Error(message), { status, isOutage: [429, 502, 503, 504].includes(status) });
}

export const post = (route, body) => call("POST", route, { body });
