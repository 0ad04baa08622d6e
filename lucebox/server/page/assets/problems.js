// What can go wrong with a request, each time in words that say what happened and what to do.

export class Problem extends Error {
  /** `state` is the word for the server in the page's header. */
  constructor(message, state = "failing") {
    super(message);
    this.state = state;
  }
}

export const unreachable = () =>
  new Problem(
    "The server cannot be reached. Start it with “lucebox serve”, or check the connection.",
    "out of reach",
  );

export const frozen = () =>
  new Problem(
    "The server does not answer. It may be frozen or overloaded: see its log, or restart it.",
    "not answering",
  );

export const stopping = () =>
  new Problem("The server is shutting down. Start it again with “lucebox serve”.", "stopping");

export const crashed = () =>
  new Problem("The server's model has failed. See the server's log, and restart it.");

export const cutOff = () =>
  new Problem("The connection broke before the reply ended. Check the server, then retry.");

export const vanished = (name) =>
  new Problem(`${name} is no longer on this server, or is damaged. Choose another model.`);

export const locked = (hasKey) =>
  new Problem(
    hasKey
      ? "The server refused the API key. Enter the one that it was started with."
      : "The server needs its API key. Enter the one that it was started with.",
    "locked",
  );

/** This is for an answer that is not the daemon's, such as a proxy's error page or login form. */
export function foreignAnswer(status) {
  const advice = {
    401: "Reload the page to sign in to it.",
    413: "It allows no request this large: send less, or raise its limit.",
  };
  return new Problem(
    `Something between this page and lucebox, such as a proxy, answered with HTTP ${status}. ` +
      (advice[status] ?? "Check that lucebox is running, and that the proxy can reach it."),
    "out of reach",
  );
}

/** `error` is the daemon's error object. One that comes within a stream has no status. */
export function refusal(error, status) {
  const cause = error.message.replace(/\.?$/, ".");
  if (error.code === "context_length_exceeded" || status === 413) {
    const advice = "Edit your message to shorten it, or start a new chat.";
    return new Problem(`This is too long for the model. ${advice} The server said: ${cause}`);
  }
  if (error.code === "model_load_failed") {
    return new Problem(`${cause} Choose another model, or mend this and retry.`);
  }
  if (status === 503) return new Problem(`The server is busy: ${cause} Retry in a moment.`);
  if (status === 403) return new Problem(`The server does not accept this page: ${cause}`);
  if (status < 500) {
    return new Problem(`The server refused this: ${cause} Edit it, or choose another model.`);
  }
  return new Problem(`The server failed: ${cause} Retry, or restart it if this goes on.`);
}
