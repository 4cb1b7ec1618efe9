cmake_minimum_required(VERSION 3.24)
project(onnxdrop LANGUAGES CXX)
