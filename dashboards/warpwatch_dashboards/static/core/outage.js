// Carries on after the network was cut, or the collector was restarted.

import { call } from "./api.js";

const LONGEST_WAIT_S = 5;

/** @param {unknown} error of a call to the collector */
export const isOutage = (error) => error instanceof Error && "isOutage" in error && error.isOutage === true;

/** @param {number} failures in a row */
export const retryDelayMs = (failures) => 1000 * Math.min(failures, LONGEST_WAIT_S);

/**
 * Repeats `attempt` until no outage stops it, or until the signal is aborted.
 * @template T
 * @param {() => Promise<T>} attempt
 * @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
export async function outlastOutage(attempt, signal) {
  for (let failures = 1; ; failures++) {
    try {
      return await attempt();
    } catch (error) {
      if (!isOutage(error) || signal?.aborted) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, retryDelayMs(failures)));
  }
}

/**
 * For a script that did not load. If the collector answers at once, the script itself is at fault.
 * @param {() => unknown} retry is called when the collector is back
 * @param {AbortSignal} [signal]
 */
export async function afterOutage(retry, signal) {
  let attempts = 0;
  const ask = () => {
    attempts++;
    return call("GET", "/session");
  };
  await outlastOutage(ask, signal).catch(() => undefined);
  if (attempts > 1 && !signal?.aborted) retry();
}

/** @param {AbortSignal} [signal] A browser remembers an import that failed, so only a reload can repeat it. */
export const reloadAfterOutage = (signal) => afterOutage(() => location.reload(), signal);
