// Downloads one URL with Go's standard client or with quic-go, as a program in Go would.
package main

import (
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/quic-go/quic-go/http3"
)

// Go's HTTP/2 client sends a WINDOW_UPDATE for each 4 KiB that its caller reads.
const readBytes = 4 << 10

func main() {
	version := flag.Int("http", 2, "the major version of HTTP")
	pause := flag.Duration("pause", 0, "the pause after each read")
	output := flag.String("output", "", "the file for the body")
	flag.Parse()
	if err := download(flag.Arg(0), *version, *pause, *output); err != nil {
		log.Fatal(err)
	}
}

func download(url string, version int, pause time.Duration, output string) error {
	config := &tls.Config{InsecureSkipVerify: true}
	var client http.Client
	if version == 3 {
		transport := &http3.Transport{TLSClientConfig: config}
		defer transport.Close()
		client.Transport = transport
	} else {
		client.Transport = &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: version == 2}
	}

	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || response.ProtoMajor != version {
		return fmt.Errorf("the answer is %s %s", response.Proto, response.Status)
	}

	file, err := os.Create(output)
	if err != nil {
		return err
	}
	defer file.Close()
	for {
		_, err := io.CopyN(file, response.Body, readBytes)
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
		time.Sleep(pause)
	}
}
