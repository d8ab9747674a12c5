//! Requests to the kernel over netlink, one at a time.

use std::io;

use anyhow::{Context, Result, bail};
use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_F_NESTED, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP,
    NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};

const DUMP_ATTEMPTS: usize = 20;

pub struct Netlink(Socket);

impl Netlink {
    pub fn open(protocol: isize) -> Result<Self> {
        let mut socket = Socket::new(protocol).context("cannot open a netlink socket")?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    /// A consistent list. One that a change interrupted could leave out something that is there.
    pub fn dump<M>(&self, request: &M) -> Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable + Clone,
    {
        self.dump_as(request)
    }

    /// [`Self::dump`], with replies of another type.
    pub fn dump_as<R: NetlinkDeserializable>(
        &self,
        request: &(impl NetlinkSerializable + Clone),
    ) -> Result<Vec<R>> {
        for _ in 0..DUMP_ATTEMPTS {
            if let Some(replies) = self.exchange(request.clone(), NLM_F_DUMP)? {
                return Ok(replies);
            }
        }
        bail!("the list kept changing while it was read")
    }

    /// The replies to a single request. A refusal is an [`io::Error`].
    pub fn request<M: NetlinkSerializable + NetlinkDeserializable>(
        &self,
        request: M,
    ) -> Result<Vec<M>> {
        Ok(self.exchange(request, NLM_F_ACK)?.unwrap_or_default())
    }

    /// Asks for a change, with these flags too.
    pub fn change(&self, request: impl NetlinkSerializable, flags: u16) -> Result<()> {
        self.exchange::<Raw>(request, NLM_F_ACK | flags).map(drop)
    }

    fn exchange<M: NetlinkDeserializable>(
        &self,
        request: impl NetlinkSerializable,
        flags: u16,
    ) -> Result<Option<Vec<M>>> {
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | flags;
        let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(request));
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let (mut replies, mut consistent) = (Vec::new(), true);
        loop {
            let (bytes, _) = self.0.recv_from_full()?;
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let reply = NetlinkMessage::<M>::deserialize(rest)
                    .context("cannot read the kernel's reply")?;
                rest = rest
                    .get((reply.header.length as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
                consistent &= reply.header.flags & NLM_F_DUMP_INTR == 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(inner) => replies.push(inner),
                    NetlinkPayload::Error(error) if error.code.is_some() => bail!(error.to_io()),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        bail!(io::Error::from_raw_os_error(-done.code))
                    }
                    _ => return Ok(consistent.then_some(replies)),
                }
            }
        }
    }
}

/// The number of the kernel's refusal, if that is what `error` is.
pub fn errno(error: &anyhow::Error) -> Option<i32> {
    error.downcast_ref().and_then(io::Error::raw_os_error)
}

const HEADER_LEN: usize = 4;

/// A generic or netfilter message, for the requests that no crate knows.
#[derive(Clone)]
pub struct Raw {
    pub kind: u16,
    pub header: [u8; HEADER_LEN],
    pub attributes: Vec<u8>,
}

impl Raw {
    /// The value at the end of a path of nested attributes.
    pub fn value(&self, path: &[u16]) -> Option<&[u8]> {
        path.iter().try_fold(&self.attributes[..], |bytes, kind| {
            let mut attributes = NlasIterator::new(bytes).map_while(Result::ok);
            let found = attributes.find(|it| it.kind() == kind & !NLA_F_NESTED)?;
            let len = usize::from(found.length());
            found.into_inner().get(NLA_HEADER_SIZE..len)
        })
    }

    pub fn attribute<const N: usize>(&self, path: &[u16]) -> Option<[u8; N]> {
        self.value(path)?.try_into().ok()
    }
}

impl NetlinkSerializable for Raw {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        HEADER_LEN + self.attributes.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&[&self.header[..], &self.attributes[..]].concat());
    }
}

impl NetlinkDeserializable for Raw {
    type Error = DecodeError;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let too_short = || DecodeError::buffer_too_small(payload.len(), HEADER_LEN);
        let (start, rest) = payload.split_first_chunk::<HEADER_LEN>().ok_or_else(too_short)?;
        Ok(Self { kind: header.message_type, header: *start, attributes: rest.to_vec() })
    }
}

/// One attribute, encoded.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}
