//! A file that the guest agent has open.

use qapi::qga;

use super::agent::{Agent, Trouble};

pub struct GuestFile<'a> {
    agent: &'a Agent<'a>,
    handle: i64,
}

impl<'a> GuestFile<'a> {
    /// `mode` is that of `fopen`.
    pub fn open(agent: &'a Agent<'a>, path: &str, mode: &str) -> Result<Self, Trouble> {
        let handle = agent.call(&qga::guest_file_open {
            path: path.into(),
            mode: Some(mode.into()),
        })?;
        agent.bequeath(&qga::guest_file_close { handle });
        Ok(Self { agent, handle })
    }

    /// An agent opens none while it cannot write its own state, which it keeps in /run as a rule.
    pub fn can_be_opened(agent: &'a Agent<'a>) -> Result<bool, Trouble> {
        match Self::open(agent, "/dev/null", "r") {
            Err(Trouble::Refused(why)) => Ok(!why.contains("persistent state")),
            opened => opened.map(|_| true),
        }
    }

    /// Never for a pipe: the agent drops what it has read if there is less than it was asked for.
    pub fn read(&self, most: usize) -> Result<Vec<u8>, Trouble> {
        let read = self.agent.call(&qga::guest_file_read {
            handle: self.handle,
            count: most.try_into().ok(),
        })?;
        Ok(read.buf_b64)
    }

    /// A full disk may show only at the `flush`.
    pub fn write(&self, bytes: Vec<u8>) -> Result<(), Trouble> {
        let length = bytes.len();
        let written = self.agent.call(&qga::guest_file_write {
            handle: self.handle,
            buf_b64: bytes,
            count: None,
        })?;
        if written.count.try_into() != Ok(length) {
            let text = "the guest agent wrote only a part; the guest's disk may be full";
            return Err(Trouble::Failed(text.into()));
        }
        Ok(())
    }

    pub fn flush(&self) -> Result<(), Trouble> {
        let handle = self.handle;
        self.agent.call(&qga::guest_file_flush { handle }).map(drop)
    }

    pub fn rewind(&self) -> Result<(), Trouble> {
        let seek = qga::guest_file_seek {
            handle: self.handle,
            offset: 0,
            whence: qga::GuestFileWhence::value(0),
        };
        self.agent.call(&seek).map(drop)
    }
}

impl Drop for GuestFile<'_> {
    fn drop(&mut self) {
        let handle = self.handle;
        let _ = self.agent.call(&qga::guest_file_close { handle });
    }
}
