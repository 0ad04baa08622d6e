"""A chat in the terminal: its prompt and its commands."""

import re
from contextlib import suppress

from lucebox.bench.connection import ServerApi
from lucebox.clients.chat import Chat
from lucebox.clients.loading import load
from lucebox.clients.served_models import ListedModel, list_models, require_chat
from lucebox.console import console
from lucebox.errors import LuceboxError

# A path such as /etc/hosts is no command, and nor is a line that starts with a space.
COMMAND = re.compile(r"(?P<word>/[\w?-]*)(\s+(?P<argument>.*))?", re.DOTALL)
ALIASES = {"/": "/help", "/?": "/help", "/exit": "/bye", "/quit": "/bye", "/load": "/model"}
QUOTES = '"""'
HELP = f"""\
/model       List the models
/model NAME  Go on with another model
/clear       Start a new conversation
/bye         Leave, as /exit and Ctrl-D do
/help        Show this, as /? does

{QUOTES} begins and ends a message of several lines.
Ctrl-C stops a reply, and Up brings back what you typed."""


def chat(server: ServerApi, model: ListedModel, question: str | None, effort: str | None) -> None:
    """Answers the question, or without one chats until the user leaves."""
    require_chat(server, model)
    load(server, model)
    conversation = Chat(server, model, effort)
    if question is not None:
        conversation.ask(question)
        return

    with suppress(ImportError):
        import readline  # The import gives input() line editing and a history.

        # Python turns this off, and each line of a paste would then be a message.
        readline.parse_and_bind("set enable-bracketed-paste on")

    _note(f"{model.name} on {server.url}\n/help lists the commands, and /bye leaves.")
    while True:
        try:
            _handle(conversation, input("\n> "))
        except LuceboxError as error:
            console.print(str(error), style="red")
        except KeyboardInterrupt:
            console.print()
        except EOFError:
            console.print()
            return


def _handle(conversation: Chat, line: str) -> None:
    if command := COMMAND.fullmatch(line.rstrip()):
        _run_command(conversation, command["word"], command["argument"])
    elif text := _whole_message(line):
        _send(conversation, text)


def _whole_message(line: str) -> str:
    if not line.startswith(QUOTES):
        return line.strip()
    lines = [line.removeprefix(QUOTES)]
    try:
        while not lines[-1].rstrip().endswith(QUOTES):
            lines.append(input("... "))
    except EOFError:
        raise KeyboardInterrupt from None  # Ctrl-D drops the message, and not the conversation.
    text = "\n".join(lines).rstrip().removesuffix(QUOTES).strip("\n")
    with suppress(ImportError):
        import readline

        readline.add_history(f"{QUOTES}{text}{QUOTES}")  # Up then brings back all of it.
    return text


def _send(conversation: Chat, text: str) -> None:
    try:
        # The model may have been unloaded since, or removed, when the default would answer.
        conversation.switch_to(conversation.model.id)
        conversation.ask(text)
    except LuceboxError as error:
        console.print(str(error), style="red")
        _note("The conversation is as it was. Up brings back your message.")


def _run_command(conversation: Chat, word: str, argument: str | None) -> None:
    match ALIASES.get(word.lower(), word.lower()), argument:
        case "/help", _:
            console.print(HELP)
        case "/model", None:
            _list_models(conversation)
        case "/model", str(name):
            conversation.switch_to(name)
            _note(f"The conversation goes on with {conversation.model.name}.")
        case "/clear", None:
            conversation.messages = []
            _note("The conversation is cleared.")
        case "/bye", None:
            raise EOFError
        case "/clear" | "/bye", _:
            raise LuceboxError(f"{word} takes nothing after it")
        case _:
            raise LuceboxError(
                f"{word} is no command: see /help. To send such a line, start it with a space"
            )


def _list_models(conversation: Chat) -> None:
    for model in list_models(conversation.server):
        if model.can_chat:
            marker = "*" if model.id == conversation.model.id else " "
            remark = "  (loaded)" if model.loaded else ""
            console.print(f"{marker} {model.name}{remark}")


def _note(text: str) -> None:
    console.print(text, style="dim", soft_wrap=False)
