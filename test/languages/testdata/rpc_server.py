"""Answers each request on the queue that it names."""

import sys

import pika


def answer(channel, method, request, body):
    reply = f"{int(body) * request.headers['factor']} for {request.app_id}"
    channel.basic_publish("", request.reply_to, reply, pika.BasicProperties(correlation_id=request.correlation_id))
    channel.basic_ack(method.delivery_tag)


channel = pika.BlockingConnection(pika.URLParameters(sys.argv[1])).channel()
channel.basic_consume("requests", answer)
channel.start_consuming()
