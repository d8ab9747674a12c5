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
const OBJ_GET_INFO: i32 = 15;
const LINK_UPDATE: i32 = 29;
const LINK_DETACH: i32 = 34;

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

fn open(pin: &Path) -> io::Result<Option<OwnedFd>> {
    let path = CString::new(pin.as_os_str().as_bytes())?;
    // SAFETY: the block is a path and no flags.
    let fd = unsafe { bpf(OBJ_GET, &mut [readable(path.as_c_str()), 0]) }?;
    // SAFETY: the kernel has just opened it for us.
    Ok(fd.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
}

/// Whether a TCX, XDP or cgroup link is pinned here, and still has its device or cgroup.
pub fn is_attached(pin: &Path) -> io::Result<bool> {
    #[repr(C)]
    struct Attr(i32, u32, u64);
    let Some(link) = open(pin)? else { return Ok(false) };
    // For all three kinds, `bpf_link_info` names the target in its fifth word.
    let mut info = [0_u32; 6];
    // SAFETY: the block is a descriptor, a length, and a buffer of that length.
    unsafe { bpf(OBJ_GET_INFO, &mut Attr(link.as_raw_fd(), 24, writable(&mut info))) }?;
    Ok(info[4] != 0)
}

/// Takes the program of a pinned link off its hook.
pub fn detach(pin: &Path) -> io::Result<()> {
    let Some(link) = open(pin)? else { return Ok(()) };
    // SAFETY: the block is a descriptor.
    unsafe { bpf(LINK_DETACH, &mut link.as_raw_fd()) }.map(drop)
}

/// Replaces the program of a pinned link in one step. Returns false if there is no such link, or if
/// what it was attached to has gone.
pub fn swap_program(pin: &Path, program: BorrowedFd<'_>) -> io::Result<bool> {
    let Some(link) = open(pin)? else { return Ok(false) };
    // SAFETY: the block is two descriptors and no flags.
    match unsafe { bpf(LINK_UPDATE, &mut [link.as_raw_fd(), program.as_raw_fd(), 0, 0]) } {
        Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => Ok(false),
        result => result.map(|updated| updated.is_some()),
    }
}
