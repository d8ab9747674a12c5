//! The `bpf` system call, for the little that aya does not offer.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya::maps::{MapData, MapType};

const MAP_CREATE: i32 = 0;
pub(super) const LOOKUP: i32 = 1;
pub(super) const UPDATE: i32 = 2;
pub(super) const DELETE: i32 = 3;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const OBJ_GET_INFO: i32 = 15;
const PROG_QUERY: i32 = 16;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;
const LINK_NEXT_ID: i32 = 31;
const LINK_DETACH: i32 = 34;

/// Returns `None` for something that is not there, or the end of a map.
///
/// # Safety
/// `attr` is the attribute block of `command`, and its pointers are to buffers of the right sizes.
pub(super) unsafe fn bpf<T>(command: i32, attr: &mut T) -> io::Result<Option<i32>> {
    // SAFETY: as the caller promises.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) };
    if let Ok(result @ 0..) = i32::try_from(result) {
        return Ok(Some(result));
    }
    let error = io::Error::last_os_error();
    if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) }
}

/// An address for the kernel to read from.
pub(super) fn readable<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

/// An address for the kernel to write to.
pub(super) fn writable<T: ?Sized>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).expose_provenance() as u64
}

/// `bpf_attr` for the commands on one entry.
#[repr(C)]
#[derive(Default)]
pub(super) struct EntryAttr {
    pub fd: u32,
    pub pad: u32,
    pub key: u64,
    pub value: u64,
    pub flags: u64,
}

pub(super) fn fd(map: &MapData) -> u32 {
    map.fd().as_fd().as_raw_fd().cast_unsigned()
}

/// Runs [`LOOKUP`] or [`UPDATE`] on a map whose keys and values are single words.
pub(super) fn word(
    command: i32,
    map: &MapData,
    key: u32,
    mut value: u32,
) -> io::Result<Option<u32>> {
    let info = map.info().map_err(io::Error::other)?;
    let is_array =
        info.map_type().is_ok_and(|it| matches!(it, MapType::Array | MapType::ArrayOfMaps));
    if !is_array || info.value_size() != 4 {
        return Err(io::Error::other("it is not zonelb's map"));
    }
    let (key, at) = (readable(&key), writable(&mut value));
    // SAFETY: a key and a value, of the sizes that the map has.
    let found = unsafe {
        bpf(command, &mut EntryAttr { fd: fd(map), key, value: at, ..EntryAttr::default() })
    }?;
    Ok(found.map(|_| value))
}

fn create(name: &str, definition: [u32; 6]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attr([u32; 6], u32, [u8; 16]);
    let mut attr = Attr(definition, 0, [0; 16]);
    attr.2[..15].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
    // SAFETY: the block is a type, three sizes, flags, an inner map, an unused word and a name.
    let fd = unsafe { bpf(MAP_CREATE, &mut attr) }?.ok_or(io::ErrorKind::NotFound)?;
    // SAFETY: the kernel has just opened it for us.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// A hash map that takes memory for an entry only while it holds it. aya's would have no name.
pub(super) fn create_hash(name: &str, key: u32, value: u32, entries: u32) -> io::Result<OwnedFd> {
    const NO_PREALLOC: u32 = 1;
    create(name, [MapType::Hash as u32, key, value, entries, NO_PREALLOC, 0])
}

/// An array of one map like `template`. aya's template would have type information, and Linux 6.1
/// then takes no map without it.
pub(super) fn create_pointer(name: &str, template: &MapData) -> io::Result<OwnedFd> {
    create(name, [MapType::ArrayOfMaps as u32, 4, 4, 1, 0, fd(template)])
}

/// An attachment of a program, which lasts while it is open or pinned.
pub(crate) struct Link(OwnedFd);

impl Link {
    /// Attaches to a device by its index, or to a cgroup by its descriptor. aya would go by the
    /// kernel's version number, and by names that need not be text.
    pub(crate) fn create(
        program: BorrowedFd<'_>,
        target: u32,
        hook: u32,
        flags: u32,
    ) -> io::Result<Self> {
        let mut attr = [program.as_raw_fd().cast_unsigned(), target, hook, flags];
        // SAFETY: the block is a descriptor, a target, an attach type and flags.
        let fd = unsafe { bpf(LINK_CREATE, &mut attr) }?.ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: the kernel has just opened it for us.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub(crate) fn open(pin: &Path) -> io::Result<Option<Self>> {
        Ok(open_pin(pin)?.map(Self))
    }

    pub(crate) fn pin(&self, at: &Path) -> io::Result<()> {
        pin(self.0.as_fd(), at)
    }

    /// The id of its program, if it is a TCX, XDP or cgroup link that still has its target.
    pub(crate) fn program(&self) -> io::Result<Option<u32>> {
        #[repr(C)]
        struct Attr(i32, u32, u64);
        // For all three kinds, `bpf_link_info` names the target in its fifth word.
        let mut info = [0_u32; 6];
        // SAFETY: the block is a descriptor, a length, and a buffer of that length.
        unsafe { bpf(OBJ_GET_INFO, &mut Attr(self.0.as_raw_fd(), 24, writable(&mut info))) }?;
        Ok((info[4] != 0).then_some(info[2]))
    }

    /// Takes its program off the hook.
    pub(crate) fn detach(&self) -> io::Result<()> {
        // SAFETY: the block is a descriptor.
        unsafe { bpf(LINK_DETACH, &mut self.0.as_raw_fd()) }.map(drop)
    }
}

/// The map or link that is pinned there, if any is.
pub(super) fn open_pin(at: &Path) -> io::Result<Option<OwnedFd>> {
    let path = CString::new(at.as_os_str().as_bytes())?;
    // SAFETY: the block is a path and no flags.
    let fd = unsafe { bpf(OBJ_GET, &mut [readable(path.as_c_str()), 0]) }?;
    // SAFETY: the kernel has just opened it for us.
    Ok(fd.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
}

/// Pins a map or a link.
pub(super) fn pin(object: BorrowedFd<'_>, at: &Path) -> io::Result<()> {
    #[repr(C)]
    struct Attr(u64, i32, u32);
    let path = CString::new(at.as_os_str().as_bytes())?;
    let mut attr = Attr(readable(path.as_c_str()), object.as_raw_fd(), 0);
    // SAFETY: the block is a path, a descriptor and no flags.
    unsafe { bpf(OBJ_PIN, &mut attr) }?.map(drop).ok_or(io::ErrorKind::NotFound.into())
}

/// The ids of the programs on a hook of a device or a cgroup, in the order in which they run.
pub(super) fn attached(target: u32, hook: u32, flags: u32) -> io::Result<Vec<u32>> {
    /// The kernel allows no more on a TCX hook.
    const MOST: u32 = 64;
    #[repr(C)]
    struct Attr {
        asked: [u32; 4],
        ids: u64,
        count: u32,
        /// The kernel writes a revision at the end, whatever size it is told.
        rest: [u32; 9],
    }
    let mut ids = vec![0; MOST as usize];
    loop {
        let count = u32::try_from(ids.len()).unwrap_or(MOST);
        let mut attr =
            Attr { asked: [target, hook, flags, 0], ids: writable(&mut *ids), count, rest: [0; 9] };
        // SAFETY: the block asks for ids alone, and has room for `count` of them.
        let outcome = unsafe { bpf(PROG_QUERY, &mut attr) };
        ids.resize(attr.count as usize, 0);
        match outcome {
            Err(error) if error.raw_os_error() == Some(libc::ENOSPC) && attr.count > count => {}
            Ok(None) => return Ok(Vec::new()),
            outcome => return outcome.map(|_| ids),
        }
    }
}

/// Replaces the program of a pinned link in one step. Returns false if there is no such link, or if
/// what it was attached to has gone.
pub(super) fn swap_program(pin: &Path, program: BorrowedFd<'_>) -> io::Result<bool> {
    let Some(Link(link)) = Link::open(pin)? else { return Ok(false) };
    // SAFETY: the block is two descriptors and no flags.
    match unsafe { bpf(LINK_UPDATE, &mut [link.as_raw_fd(), program.as_raw_fd(), 0, 0]) } {
        Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => Ok(false),
        result => result.map(|updated| updated.is_some()),
    }
}

/// The id of the newest BPF link of any owner, if there is one that is newer than `after`.
pub(super) fn newest_link(after: u32) -> io::Result<Option<u32>> {
    let mut ids = [after, 0, 0];
    // SAFETY: the block is an id, room for the next, and flags.
    while unsafe { bpf(LINK_NEXT_ID, &mut ids) }?.is_some() {
        ids[0] = ids[1];
    }
    Ok(Some(ids[0]).filter(|it| *it != after))
}
