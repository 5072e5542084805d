//! Against a scripted peer, for what a real QEMU cannot be made to do.

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;

#[tokio::test(start_paused = true)]
async fn early_unknown_and_late_messages_do_no_harm() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (sender, mut events) = mpsc::channel(8);
    let qmp = Qmp::start(ours, sender, false);
    let (reader, mut qemu) = theirs.into_split();
    let mut commands = BufReader::new(reader).lines();
    let opening = concat!(
        "{\"event\": \"STOP\"}\n{\"event\": \"FROM_THE_FUTURE\", \"data\": 1}\nnot JSON\n",
        "{\"QMP\": {\"version\": {\"qemu\": {\"major\": 99, \"minor\": 1, \"micro\": 2}}}}\n"
    );
    qemu.write_all(opening.as_bytes()).await.unwrap();
    assert!(matches!(
        events.recv().await,
        Some(Event::Qemu(QemuEvent::Stopped))
    ));
    assert!(matches!(
        events.recv().await,
        Some(Event::Qemu(QemuEvent::Greeted {
            version: (99, 1, 2)
        }))
    ));

    assert_eq!(
        qmp.queue.execute("slow", json!({}), TIMEOUT).await,
        Err(CallError::Timeout)
    );

    tokio::time::resume();
    let answer_all = async {
        for _ in ["qmp_capabilities", "slow", "next"] {
            let command: Value = commands
                .next_line()
                .await
                .unwrap()
                .unwrap()
                .parse()
                .unwrap();
            let reply = json!({"id": command["id"], "return": command["execute"]});
            qemu.write_all(format!("{reply}\n").as_bytes())
                .await
                .unwrap();
        }
    };
    let (reply, ()) = tokio::join!(qmp.queue.execute("next", json!({}), TIMEOUT), answer_all);
    assert_eq!(reply, Ok("next".into()));

    drop((commands, qemu));
    assert!(matches!(
        events.recv().await,
        Some(Event::Qemu(QemuEvent::Closed))
    ));
    assert_eq!(
        qmp.queue.execute("gone", json!({}), TIMEOUT).await,
        Err(CallError::Closed)
    );
}
