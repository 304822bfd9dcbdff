// Who is signed in. The collector enforces roles; pages use this only to say why a control is off.

const RANKS = ["viewer", "operator", "admin"];

export const session = { demo: false, caller: null, sso_url: null };

export const may = (role) => RANKS.indexOf(session.caller?.role) >= RANKS.indexOf(role);
export const needs = (role) => `This needs the ${role} role, and you have the ${session.caller?.role} role.`;
