// Drives the real clients. Each line of input is a command, and each line of output their state.
const { AbstractChat, DefaultChatTransport, validateUIMessages, ...ai } = require("ai");
const { HttpAgent } = require("@ag-ui/client");
const readline = require("node:readline");

let url; // the server's, which a restart changes
const relocated = (address, options) => fetch(address.replace("http://server", url), options);
const headersOf = (token) => ({ authorization: `Bearer ${token}` });

// What `useChat` is, without React.
class Chat extends AbstractChat {
  constructor({ messages, ...options }) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => state.messages.push(structuredClone(message)),
      popMessage: () => state.messages.pop(),
      replaceMessage: (at, message) => (state.messages[at] = structuredClone(message)),
      snapshot: structuredClone,
    };
    super({ ...options, state });
  }
}

let chat, finished;
const untilFinished = (act) => new Promise((resolve) => ((finished = resolve), act()));
const vercel = {
  async open({ thread, token }) {
    const options = { headers: headersOf(token) };
    const stored = await (await fetch(`${url}/vercel/${thread}`, options)).json();
    chat = new Chat({
      id: thread,
      messages: stored.length ? await validateUIMessages({ messages: stored }) : [],
      transport: new DefaultChatTransport({ api: "http://server/vercel", fetch: relocated, ...options }),
      sendAutomaticallyWhen: (state) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(state),
      onFinish: () => finished?.(),
    });
  },
  send: (message) => chat.sendMessage(message),
  regenerate: (options) => chat.regenerate(options),
  approve: (word) => untilFinished(() => chat.addToolApprovalResponse(word)),
  answer: (word) => untilFinished(() => chat.addToolOutput({ tool: "ask", ...word })),
  resume: () => chat.resumeStream(),
  async sendAndLeave(message) {
    const sent = chat.sendMessage(message);
    while (!chat.lastMessage?.parts.some((part) => part.state === "streaming" && part.text))
      await new Promise((resolve) => setTimeout(resolve, 10));
    await chat.stop();
    await sent;
  },
  state: () => ({ messages: chat.messages, error: chat.error?.message ?? null }),
};

let agent, events, failure;
const agui = {
  open({ thread, token }) {
    const options = { threadId: thread, headers: headersOf(token), fetch: relocated };
    agent = new HttpAgent({ url: "http://server/ag-ui", ...options });
  },
  async run({ messages, say, ...parameters }) {
    events = [];
    failure = null;
    if (messages) agent.setMessages(messages);
    if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
    const subscriber = { onEvent: ({ event }) => void events.push(event) };
    await agent.runAgent(parameters, subscriber).catch((error) => (failure = error.message));
  },
  state: () => ({ messages: agent.messages, interrupts: agent.pendingInterrupts, events, failure }),
};

(async () => {
  const client = { vercel, agui }[process.argv[2]];
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const { command, server, given } = JSON.parse(line);
    url = server;
    await client[command](given);
    console.log(JSON.stringify(client.state()));
  }
})();
