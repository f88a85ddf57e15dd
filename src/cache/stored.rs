//! A response in one allocation: its headers, then its body.

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};

/// Room for the headers that each reply adds.
const ADDED_HEADERS: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    status: u16,
    header_count: u16,
    body_at: u32,
    data: Bytes,
}

impl Stored {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let fields = || headers.iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
        let body_at = fields().map(|field| 4 + field.len()).sum::<usize>();
        let mut data = Vec::with_capacity(body_at + body.len());
        for field in fields() {
            data.put_u32_le(field.len() as u32);
            data.put_slice(field);
        }
        data.put_slice(body);
        Self {
            status: status.as_u16(),
            header_count: headers.len() as u16,
            body_at: body_at as u32,
            data: data.into(),
        }
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_GATEWAY)
    }

    /// The values share the entry's allocation.
    pub fn headers(&self) -> HeaderMap {
        self.parse(&self.data)
    }

    /// The values share nothing with the entry, so they neither keep its body alive nor contend with other cores.
    pub fn detached_headers(&self) -> HeaderMap {
        self.parse(&Bytes::copy_from_slice(self.data.get(..self.header_bytes()).unwrap_or_default()))
    }

    fn parse(&self, data: &Bytes) -> HeaderMap {
        let mut rest = data.get(..self.header_bytes()).unwrap_or_default();
        let mut field = || {
            let length = rest.try_get_u32_le().ok()?;
            rest.split_off(..length as usize)
        };
        let mut headers = HeaderMap::with_capacity(usize::from(self.header_count) + ADDED_HEADERS);
        while let Some((name, value)) = field().zip(field()) {
            if let (Ok(name), Ok(value)) =
                (HeaderName::from_bytes(name), HeaderValue::from_maybe_shared(data.slice_ref(value)))
            {
                headers.append(name, value);
            }
        }
        headers
    }

    pub fn body(&self) -> Bytes {
        self.data.slice(self.data.len().min(self.body_at as usize)..)
    }

    pub fn header_bytes(&self) -> usize {
        self.body_at as usize
    }

    pub fn size(&self) -> usize {
        self.data.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_comes_back_as_it_went_in() {
        let mut headers = HeaderMap::new();
        headers.append("link", HeaderValue::from_static("<a>"));
        headers.append("link", HeaderValue::from_static(""));
        headers.append("x-name", HeaderValue::from_bytes(b"caf\xe9").unwrap());
        let stored = Stored::new(StatusCode::GONE, &headers, b"body");
        assert_eq!((stored.status(), stored.body()), (StatusCode::GONE, "body".into()));
        assert_eq!((&stored.headers(), &stored.detached_headers()), (&headers, &headers));
    }
}
