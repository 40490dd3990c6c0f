"""Threads behind a server, with their turns on a cluster's workers."""

from support.desk import Customer, Desk, streamed, texts
from support.postgres import postgres, postgres_url  # noqa: F401
from support.shop import Shop
from support.temporal import temporal  # noqa: F401

import anabranch as ab
from anabranch import audit


def test_the_desk_gives_each_user_their_deps_and_pays_once(temporal, postgres_url, tmp_path):  # noqa: F811
    with Desk(tmp_path, postgres_url) as desk:

        def worker(*flags):
            flags = "--deps-for", f"{desk.example}:customer", *flags
            temporal.worker(
                f"{desk.example}:desk", desk.store, flags=flags, cwd=tmp_path, **desk.env
            )

        worker()
        desk.open("--temporal", temporal.address)
        ada, bob = Customer(desk, "ada"), Customer(desk, "bob")
        events = bob.stream("t", "Please seat 2B.")
        assert streamed(events) == ["One moment.", "Bob: The seat on AB987 is now 2B."]
        assert [name for name, _ in events].count("handoff") == 1
        assert streamed(ada.stream("t", "Please card.")) == ["Hello Ada, you said card."]
        waiting = ada.say("t", "Please refund 50.")

        temporal.stop_workers()
        desk.example.write_text(desk.example.read_text().replace("Be brief.", "Be warm."))
        worker("--upgrade")
        ada.settle(waiting)
        events = ada.follow("t")
        assert streamed(events) == texts(events[-1][1]) == ["One moment.", "Ada: Refunded $50."]
        assert desk.refunds == ["Ada 50"]
        assert "refund" in str(audit.timeline(ab.load_run(waiting["id"], store=desk.store)))
        temporal.stop_workers()


def test_pieces_of_text_reach_the_client_while_the_model_writes(temporal, tmp_path):  # noqa: F811
    from support.hosted import shop as flow

    with Shop(tmp_path) as shop:
        temporal.worker("support.hosted:shop", shop.store, **shop.env)
        flags = "--temporal", temporal.address, "--authenticate", "support.hosted:sign_in"
        ada = Customer(shop.start(*flags, flow="support.hosted:shop"), "ada")
        for prompt, others in (("slow", []), ("both", ["Echo right."])):
            with ada.events("POST", f"/threads/{prompt}/turns", {"prompt": prompt}) as events:
                early = []
                while "Half" not in streamed(early):
                    early.append(next(events))
                shop.model.release()
                rest = list(events)
            assert sorted(streamed(early + rest)) == [*others, "Half and whole."]
            id = rest[-1][1]["id"]
            assert "Half" in [
                event.json()["text"] for event in shop.events(id) if event.event == "text"
            ]
            assert ab.replay(flow, id, store=shop.store).status == "done"
        assert streamed(ada.stream("inner", 'panel {"task": "x"}')) == ["On it.", "Done."]

        shop.is_down = True
        failed = ada.say("fail", 'book {"label": "once"}')
        shop.is_down = False
        assert ada.ask("POST", f"/runs/{failed['id']}/resume").status_code == 202
        assert streamed(ada.follow("fail")) == ["On it.", "Done."]
        assert shop.ledger == ["booked once"]
        temporal.stop_workers()
