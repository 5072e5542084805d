//! The steps of a save, a resume and a live move, sent to QEMU by hand.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::by_hand::{ByHand, Plan};
use crate::support::{Value, json};

pub struct Driven {
    vm: ByHand,
    qmp: BufReader<UnixStream>,
    /// An event may come before the reply to the command that has caused it.
    is_complete: bool,
}

impl Driven {
    pub fn start(plan: &Plan) -> Self {
        let vm = plan.start();
        let qmp = BufReader::new(vm.qmp().try_clone().unwrap());
        Self {
            vm,
            qmp,
            is_complete: false,
        }
    }

    pub fn started(&self) -> f64 {
        self.vm.started
    }

    fn read(&mut self) -> Value {
        let mut line = String::new();
        self.qmp.read_line(&mut line).unwrap();
        let message: Value = serde_json::from_str(&line).unwrap();
        assert_ne!(message["data"]["status"], "failed");
        self.is_complete |= message["data"]["status"] == "completed";
        message
    }

    fn ask(&mut self, name: &str, arguments: Value, file: Option<&File>) -> Value {
        let line = json!({"execute": name, "arguments": arguments, "id": name}).to_string();
        let files = Vec::from_iter(file.map(File::as_raw_fd));
        let control = Vec::from_iter(file.map(|_| ControlMessage::ScmRights(&files)));
        let (socket, bytes) = (
            self.qmp.get_ref().as_raw_fd(),
            [IoSlice::new(line.as_bytes())],
        );
        sendmsg::<()>(socket, &bytes, &control, MsgFlags::empty(), None).unwrap();
        loop {
            let mut message = self.read();
            if message["id"] == name {
                assert!(message["error"].is_null(), "{message}");
                return message["return"].take();
            }
        }
    }

    pub fn tell(&mut self, name: &str, arguments: Value) {
        self.ask(name, arguments, None);
    }

    /// With the folder of the key, and which end this is, for a live move.
    fn set_up(&mut self, key: Option<(&str, &str)>) {
        if let Some((dir, endpoint)) = key {
            let key = json!({"qom-type": "tls-creds-psk", "id": endpoint, "dir": dir, "endpoint": endpoint});
            self.tell("object-add", key);
        }
        let capabilities = [
            "events",
            "late-block-activate",
            "return-path",
            "auto-converge",
        ];
        let capabilities = (0..)
            .zip(capabilities)
            .map(|(index, name)| json!({"capability": name, "state": index < 2 || key.is_some()}));
        self.tell(
            "migrate-set-capabilities",
            json!({"capabilities": Value::from_iter(capabilities)}),
        );
        let creds = key.map_or("", |key| key.1);
        let parameters =
            json!({"max-bandwidth": 1_u64 << 40, "tls-creds": creds, "tls-hostname": "x"});
        self.tell("migrate-set-parameters", parameters);
    }

    fn await_stream(&mut self) {
        while !self.is_complete {
            self.read();
        }
        self.is_complete = false;
    }

    pub fn quit(mut self) {
        self.tell("quit", json!({}));
        self.vm.exited();
    }

    pub fn save(mut self, path: &str) {
        let file = File::create(path).unwrap();
        self.set_up(None);
        self.ask("getfd", json!({"fdname": "state"}), Some(&file));
        self.tell("stop", json!({}));
        self.tell("migrate", json!({"uri": "fd:state"}));
        self.await_stream();
        file.sync_all().unwrap();
        self.quit();
    }

    fn receive(plan: &Plan, tpm_folder: &str, key: Option<(&str, &str)>) -> Self {
        let mut vm = Self::start(&plan.incoming(tpm_folder));
        vm.tell("qmp_capabilities", json!({}));
        vm.set_up(key);
        vm
    }

    pub fn resume(plan: &Plan, tpm_folder: &str, path: &str) -> Self {
        let mut vm = Self::receive(plan, tpm_folder, None);
        vm.ask(
            "getfd",
            json!({"fdname": "state"}),
            Some(&File::open(path).unwrap()),
        );
        vm.tell("migrate-incoming", json!({"uri": "fd:state"}));
        vm.await_stream();
        vm.tell("cont", json!({}));
        vm
    }

    /// Returns once the guest's agent has run `true`.
    pub fn run_true(&mut self) {
        let mut agent = self.vm.socket("guest-agent");
        let mut replies = BufReader::new(agent).lines();
        let mut ask = |name: &str, arguments: Value| {
            writeln!(
                agent,
                "{}",
                json!({"execute": name, "arguments": arguments})
            )
            .unwrap();
            serde_json::from_str::<Value>(&replies.next().unwrap().unwrap()).unwrap()["return"]
                .take()
        };
        let process = ask(
            "guest-exec",
            json!({"path": "true", "capture-output": true}),
        );
        while ask("guest-exec-status", process.clone())["exited"] != true {}
    }

    /// `folder` has the key, and takes the TPM's state.
    pub fn move_on(mut self, plan: &Plan, folder: &str) -> Self {
        let mut next = Self::receive(plan, folder, Some((folder, "server")));
        next.tell("migrate-incoming", json!({"uri": "tcp:127.0.0.1:0"}));
        let port = next.ask("query-migrate", json!({}), None)["socket-address"][0]["port"].take();
        self.set_up(Some((folder, "client")));
        self.tell(
            "migrate",
            json!({"uri": format!("tcp:127.0.0.1:{}", port.as_str().unwrap())}),
        );
        self.await_stream();
        next.await_stream();
        next.tell("cont", json!({}));
        self.quit();
        next
    }
}
