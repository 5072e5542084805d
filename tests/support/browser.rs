//! Headless Chromium, driven by its DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::{Host, Value, json, wait_for};

pub const PROGRAM: &str = "chromium";
/// On noVNC's page.
pub const IS_CONNECTED: &str = "document.documentElement.classList.contains('noVNC_connected')";

pub struct Browser {
    child: Child,
    replies: BufReader<ChildStdout>,
    page: Value,
    calls: u64,
}

impl Browser {
    pub fn open(host: &Host, url: &str) -> Self {
        let home = host.path("browser");
        let start = format!(
            "exec {PROGRAM} --headless --no-sandbox --disable-gpu --disable-dev-shm-usage \
             --disable-background-networking --disable-component-update --no-proxy-server \
             --user-data-dir={home} --remote-debugging-pipe 3<&0 4>&1 >/dev/null 2>&1"
        );
        let mut command = Command::new("sh");
        command.args(["-c", &start]).env("HOME", &home);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.unwrap();
        let mut browser = Self {
            replies: BufReader::new(child.stdout.take().unwrap()),
            child,
            page: Value::Null,
            calls: 0,
        };
        let mut target = browser.call("Target.createTarget", json!({"url": url}));
        target["flatten"] = true.into();
        browser.page = browser.call("Target.attachToTarget", target)["sessionId"].take();
        browser
    }

    /// Gives null if the call fails, as it does while a page loads.
    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": parameters});
        if !self.page.is_null() {
            call["sessionId"] = self.page.clone();
        }
        write!(self.child.stdin.as_ref().unwrap(), "{call}\0").unwrap();
        loop {
            let mut message = Vec::new();
            self.replies.read_until(0, &mut message).unwrap();
            assert_eq!(message.pop(), Some(0), "Chromium has ended");
            let mut message: Value = serde_json::from_slice(&message).unwrap();
            if message["id"] == self.calls {
                return message["result"].take();
            }
        }
    }

    #[track_caller]
    pub fn wait_until(&mut self, script: &str) {
        wait_for(script, || {
            let reply = self.call("Runtime.evaluate", json!({"expression": script}));
            let holds = reply["result"]["value"] == true;
            holds.then_some(()).ok_or(reply.to_string())
        });
    }

    /// `code` is the key's place, such as `KeyA`.
    pub fn press(&mut self, key: &str, code: &str) {
        for kind in ["keyDown", "keyUp"] {
            let event = json!({"type": kind, "key": key, "code": code});
            self.call("Input.dispatchKeyEvent", event);
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // This closes its input first, at which it ends its helpers too.
        let _ = self.child.wait();
    }
}
