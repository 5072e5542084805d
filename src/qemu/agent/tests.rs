//! Against a scripted agent, for what a real one cannot be made to do.

use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_mute_agent_never_gets_the_command_and_a_later_one_is_understood() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let agent = GuestAgent::start(ours);
    assert_eq!(agent.shutdown().await, Err(CallError::Timeout));

    tokio::time::resume();
    let guest = tokio::spawn(async move {
        let (reader, mut writer) = theirs.into_split();
        writer
            .write_all(b"{\"return\": 1}\n{\"return\": {\"half")
            .await
            .unwrap();
        let mut lines = BufReader::new(reader).split(b'\n');
        let mut heard = Vec::new();
        while let Some(line) = lines.next_segment().await.unwrap() {
            let command: Value =
                serde_json::from_slice(line.strip_prefix(&[DELIMITER]).unwrap_or(&line)).unwrap();
            heard.push(command["execute"].as_str().unwrap().to_owned());
            let reply = match command["arguments"].get("id") {
                Some(id) => [&[DELIMITER], format!("{{\"return\": {id}}}\n").as_bytes()].concat(),
                None => b"{\"return\": {\"id\": \"debian\", \"odd\": [1]}}\n".to_vec(),
            };
            writer.write_all(&reply).await.unwrap();
        }
        heard
    });
    assert_eq!(
        agent.os_info().await,
        Ok(Answer::OsInfo(json!({"id": "debian"})))
    );
    // Only a question about a process or an open file follows on without a sync.
    for name in ["guest-file-read", "guest-exec"] {
        agent.queue.execute(name, json!({}), TIMEOUT).await.unwrap();
    }
    drop(agent);
    assert_eq!(
        guest.await.unwrap(),
        [
            "guest-sync-delimited",
            "guest-sync-delimited",
            "guest-get-osinfo",
            "guest-file-read",
            "guest-sync-delimited",
            "guest-exec"
        ]
    );
}
