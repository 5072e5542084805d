//! The sockets between QEMU and a device's helper. No other process can come between the two.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use uuid::Uuid;

use super::runtime_dir::short_socket_path;

fn new_socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    Ok(socket?)
}

/// Fails rather than wait for a listener whose queue is full.
fn connect(address: &SocketAddrUnix) -> io::Result<UnixStream> {
    let socket = UnixStream::from(new_socket(SocketFlags::NONBLOCK)?);
    net::connect(&socket, address)?;
    socket.set_nonblocking(false)?;
    Ok(socket)
}

/// A listener, and the first connection that it will accept.
pub fn for_one_client() -> io::Result<(OwnedFd, UnixStream)> {
    let address = SocketAddrUnix::new_abstract_name(Uuid::new_v4().as_bytes())?;
    let listener = new_socket(SocketFlags::empty())?;
    net::bind(&listener, &address)?;
    // The queue then holds one connection, so ours is the first or none.
    net::listen(&listener, 0)?;
    Ok((listener, connect(&address)?))
}

/// A listener whose name in this private `folder` is gone, and the one way to [`knock`] at it.
pub fn behind_a_door(folder: &Path) -> io::Result<(OwnedFd, OwnedFd)> {
    let folder = File::open(folder)?;
    let path = short_socket_path(&folder, &format!("{}.sock", Uuid::new_v4()));
    let listener = UnixListener::bind(&path)?;
    let door = rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    fs::remove_file(&path)?;
    Ok((listener.into(), door?))
}

pub fn knock(door: BorrowedFd) -> io::Result<UnixStream> {
    let path = format!("/proc/self/fd/{}", door.as_raw_fd());
    connect(&SocketAddrUnix::new(path)?)
}
