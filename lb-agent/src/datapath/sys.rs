//! The `bpf` system call, for the little that aya does not offer.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

const OBJ_GET: i32 = 7;
const LINK_UPDATE: i32 = 29;

/// Returns `None` for something that is not there, or the end of a map.
///
/// # Safety
/// `attr` is the attribute block of `command`, and its pointers are to buffers of the right sizes.
pub unsafe fn bpf<T>(command: i32, attr: &mut T) -> io::Result<Option<i32>> {
    // SAFETY: as the caller promises.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) };
    if let Ok(result @ 0..) = i32::try_from(result) {
        return Ok(Some(result));
    }
    let error = io::Error::last_os_error();
    if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) }
}

/// An address for the kernel to read from.
pub fn readable<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

/// An address for the kernel to write to.
pub fn writable<T: ?Sized>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).expose_provenance() as u64
}

/// Replaces the program of a pinned link in one step. Returns false if there is no such link, or if
/// what it was attached to has gone.
pub fn swap_program(pin: &Path, program: BorrowedFd<'_>) -> io::Result<bool> {
    let path = CString::new(pin.as_os_str().as_bytes())?;
    // SAFETY: the block is a path and no flags.
    let Some(link) = unsafe { bpf(OBJ_GET, &mut [readable(path.as_c_str()), 0]) }? else {
        return Ok(false);
    };
    // SAFETY: the kernel has just opened it for us.
    let link = unsafe { OwnedFd::from_raw_fd(link) };
    // SAFETY: the block is two descriptors and no flags.
    match unsafe { bpf(LINK_UPDATE, &mut [link.as_raw_fd(), program.as_raw_fd(), 0, 0]) } {
        Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => Ok(false),
        result => result.map(|updated| updated.is_some()),
    }
}
